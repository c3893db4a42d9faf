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
    server = ServerPlan.of(settings.command, settings.url) if settings.command else None
    lines = [f"Start: {shlex.join(mask_command(server.command))}"] if server else []
    lines.append(f"Server: {ServerAddress.parse(server.url if server else settings.url or '').api}")
    if settings.replay:
        lines.append(f"Requests: those of {settings.replay}, of up to {plan.traffic.longest_request_tokens():,} tokens")
    else:
        prompts = f"{len(plan.prompts):,} from {settings.prompt_file}" if plan.prompts else None
        lines.append(f"Prompts: {prompts or ', '.join(map(str, settings.prompt_tokens)) + ' tokens'}")
        lines.append(f"Answers: {', '.join(map(str, settings.output_tokens))} tokens")
    lines += [f"Load: {_describe(plan, load)}, after {settings.warmup} to warm up" for load in plan.first_loads()]
    if slo := settings.slo:
        limits = ", ".join(f"{name} {limit_ms:g} ms" for name, limit_ms in slo.limits_ms.items())
        lines.append(f"SLO: {limits}, for {100 * slo.share:g}% of requests")
    if settings.find_capacity:
        lines.append("Then: a search for the highest rate that meets the SLO")
    if settings.nsys:
        lines.append(f"Then: {settings.window_s:g} s under nsys at each load")
    return list(map(printable, lines))


def _describe(plan: Plan, load: LoadEntry) -> str:
    traffic = plan.traffic.timed(load)
    count = f"{len(traffic.numbers):,} requests" if len(traffic.numbers) < MOST_REQUESTS else "requests"
    return f"{load['name']}, {count}" + (f" in {traffic.duration_s:,.1f} s" if traffic.duration_s < math.inf else "")
