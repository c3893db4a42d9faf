"""What `--dry-run` prints. It reads the user's files, and sends nothing."""

import math
import shlex

from harness.analysis.base.secrets import mask_command
from harness.analysis.base.text import printable
from harness.analysis.runfolder.load import LoadEntry
from harness.analysis.traffic.arrivals import MOST_REQUESTS
from harness.load.address import ServerAddress
from harness.load.plan import Plan
from harness.load.server import ServerPlan
from harness.load.settings import LoadSettings


def preview_load(given: LoadSettings) -> list[str]:
    plan = Plan.of(given)
    settings = plan.settings
    lines = [*_server_lines(settings), *_length_lines(plan)]
    lines += [f"Load: {_describe(plan, load)}, after {settings.warmup} to warm up" for load in plan.first_loads()]
    if slo := settings.slo:
        limits = ", ".join(f"{name} {limit_ms:g} ms" for name, limit_ms in slo.limits_ms.items())
        lines.append(f"SLO: {limits}, for {100 * slo.share:g}% of requests")
    if settings.find_capacity:
        lines.append("Then: a search for the highest rate that meets the SLO")
    if settings.nsys:
        lines.append(f"Then: {settings.window_s:g} s under nsys at each load")
    return list(map(printable, lines))


def _server_lines(settings: LoadSettings) -> list[str]:
    if not settings.command:
        return [f"Server: {ServerAddress.parse(settings.url or '').api}"]
    server = ServerPlan.of(settings.command, settings.url)
    return [f"Start: {shlex.join(mask_command(server.command))}", f"Server: {ServerAddress.parse(server.url).api}"]


def _length_lines(plan: Plan) -> list[str]:
    settings = plan.settings
    if settings.replay:
        return [f"Requests: those of {settings.replay}, of up to {plan.traffic.longest_request_tokens():,} tokens"]
    prompts = f"{', '.join(map(str, settings.prompt_tokens))} tokens"
    if plan.prompts:
        prompts = f"{len(plan.prompts):,} from {settings.prompt_file}"
    return [f"Prompts: {prompts}", f"Answers: {', '.join(map(str, settings.output_tokens))} tokens"]


def _describe(plan: Plan, load: LoadEntry) -> str:
    traffic = plan.traffic.timed(load)
    count = f"{len(traffic.numbers):,} requests" if len(traffic.numbers) < MOST_REQUESTS else "requests"
    return f"{load['name']}, {count}" + (f" in {traffic.duration_s:,.1f} s" if traffic.duration_s < math.inf else "")
