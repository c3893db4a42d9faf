"""Tells whether two runs of a cell took the same prompts from their files, and keeps none of their text."""

import hashlib
import json

from harness.analysis.cells.runs import CellRun
from harness.analysis.runfolder.engines import ENGINES
from harness.analysis.runfolder.manifest import Manifest


def prompt_digests(run: CellRun, manifest: Manifest) -> list[str]:
    """One for each repeat, since a longer run gets further into its file. Empty for a scenario that has no file."""
    if not run.plan or not run.plan.prompt_file:
        return []
    kind = ENGINES.get(manifest["engine"]["name"]) if manifest["engine"] else None
    digests = []
    for generation in run.timed:
        texts = [request.input_text or "" for request in generation.requests]
        if not any(texts):
            return []
        if kind and kind.marks_prompts:
            texts = [text.partition(" ")[2] for text in texts]
        digests.append(hashlib.sha256(json.dumps(texts).encode()).hexdigest()[:16])
    return digests
