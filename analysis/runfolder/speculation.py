"""How a run's engine speculated: as it said itself, or else as its command line or profile asked."""

from harness.analysis.runfolder.command import AskedDrafts
from harness.analysis.runfolder.engines import ENGINES, read_command
from harness.analysis.runfolder.manifest import Manifest, SpeculationInfo

METHODS_WITHOUT_MODEL = ("ngram", "ngram_gpu", "suffix")


def speculation_of(run: Manifest | None) -> SpeculationInfo | None:
    """None if it did not, or if nothing says so, as for a server that was only given by its URL."""
    if not run:
        return None
    engine = run["engine"]
    if engine and "speculation" in engine:
        return engine["speculation"]
    if not (asked := _as_asked(run)):
        return None
    return SpeculationInfo(
        method=asked.method, draft_tokens=asked.tokens, draft_name=asked.model, draft=None, shared_tensors=[]
    )


def _as_asked(run: Manifest) -> AskedDrafts | None:
    if "load" in run:
        command = read_command(run["load"]["settings"]["command"] or (), run["load"]["config_words"])
        return command.asked_drafts(command.settings)
    if not (profile := run["settings"]):
        command = read_command(run["command_line"])
        return command.asked_drafts(command.settings)
    name = profile.get("engine", "")
    if not (rules := ENGINES[name].command if name in ENGINES else None):
        return None
    return rules.asked_drafts(rules.dotted(profile.get(name, {}).get("args", {})))
