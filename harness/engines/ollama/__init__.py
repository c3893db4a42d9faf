"""The Ollama engine: the timed pass uses the server that is running, and the traced pass starts its own.

Read `engine`, then `client` and `reply` (one request), `steps` (phases from timing) and `wording` (prompts).
`address`, `model` and `server` find the server, ask what it has, and start one. `gpus` finds its cards.
"""

import contextlib
import json

from harness.analysis.base.errors import Notice, UsageError
from harness.analysis.runfolder.profile import Profile
from harness.engines import Engine
from harness.engines.ollama.address import Address, server_address
from harness.engines.ollama.client import Client, ServerDown
from harness.engines.ollama.engine import OllamaEngine, unload
from harness.engines.ollama.model import ServedModel, find_model, model_names
from harness.engines.ollama.server import OwnServer, find_ollama

_CHECK_S = 10
# Options that would undo the plan, and the key to set instead.
_OUR_OPTIONS = {"num_predict": "output_tokens", "num_ctx": "ollama.num_ctx"}


def load(profile: Profile, traced: bool) -> Engine:
    tracing = traced or profile.trace.enabled
    address = _address(profile, tracing)
    running = _running_model(profile, address, free_memory=traced) if tracing else None
    server = None
    with contextlib.ExitStack() as on_failure:
        if traced or (tracing and running is None):
            server = OwnServer(running.folder if running else None, max(size for _, size in profile.cells()))
            on_failure.callback(server.stop)
        client = Client(server.address if server else address, profile.ollama.timeout_s)
        on_failure.callback(client.close)
        engine = OllamaEngine(profile, client, server, traced)
        on_failure.pop_all()
    if server and not traced:
        message = f"No Ollama server runs at {address.url}, so the timed pass started one of its own as well."
        engine.warnings.append(Notice(code="own_server", message=message))
    return engine


def check_settings(profile: Profile) -> None:
    _address(profile, profile.trace.enabled)


def check(profile: Profile, traced: bool) -> str:
    """What a run would use, in one line. It loads nothing, and raises HarnessError if the run could not start."""
    address = _address(profile, traced)
    own = f"; --nsys starts {find_ollama()}" if traced else ""
    with contextlib.closing(Client(address, min(profile.ollama.timeout_s, _CHECK_S))) as client:
        try:
            return f"{_about(client)} has {find_model(client, profile.model).name}{own}"
        except ServerDown:
            if not traced:
                raise
            return f"no Ollama server at {address.url}{own}"


def describe_server() -> str:
    """For `harness doctor`, which has no model in mind."""
    with contextlib.closing(Client(server_address(None), _CHECK_S)) as client:
        return f"{_about(client)} has {', '.join(model_names(client)) or 'no models'}"


def _about(client: Client) -> str:
    version = client.ask("/api/version", optional=True).get("version", "of unknown version")
    return f"Ollama {version} at {client.address.url}{'' if client.address.local else ' (remote)'}"


def _address(profile: Profile, tracing: bool) -> Address:
    """The running server's, once the settings are known to make sense."""
    for option, instead in _OUR_OPTIONS.items():
        if option in profile.ollama.options:
            raise UsageError(f"ollama.options.{option} cannot be set.", f"Set {instead} instead.")
    try:
        json.dumps(profile.ollama.options, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise UsageError(f"ollama.options cannot be sent: {error}.", "Use numbers, text and lists.") from error
    address = server_address(profile.ollama.host)
    if tracing and not address.local:
        raise UsageError(
            f"--nsys cannot trace the remote Ollama server at {address.url}.",
            "Run the command on that machine, or leave out --nsys.",
        )
    return address


def _running_model(profile: Profile, address: Address, *, free_memory: bool) -> ServedModel | None:
    """None if no server runs. Two copies of a model may not fit, and ours would then spill to the CPU."""
    with contextlib.closing(Client(address, profile.ollama.timeout_s)) as client, contextlib.suppress(ServerDown):
        model = find_model(client, profile.model)
        if free_memory:
            unload(client, model.name)
        return model
    return None
