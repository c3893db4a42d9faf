"""`harness.watch_server`: the result of `harness watch` as pandas DataFrames."""

import os
import tempfile
import threading
from pathlib import Path

from harness.analysis.api import Analysis, analyze
from harness.analysis.base.errors import UsageError
from harness.analysis.schema.serving import SLO_SHARE
from harness.analysis.serving.slo import parse_slo
from harness.capture.recording import check_free
from harness.capture.runs import RunOptions
from harness.watch.run import capture_watch
from harness.watch.settings import WatchSettings


def watch_server(
    url: str,
    *,
    duration_s: float | None = None,
    slo: str | None = None,
    slo_share: float | None = None,
    model: str | None = None,
    steps: str | os.PathLike[str] | None = None,
    gpu_hour_price: float | None = None,
    kwh_price: float | None = None,
    label: str | None = None,
    output: str | os.PathLike[str] | None = None,
    stop: threading.Event | None = None,
) -> Analysis:
    """Watch a server for `duration_s`, or until Ctrl-C or `stop`. Prints nothing; raises HarnessError.

    The arguments are the options of `harness watch`. Only with `output` is the run folder kept.
    """
    if slo is None and slo_share is not None:
        raise UsageError("slo_share needs limits to meet.", "Add slo='ttft=250,tpot=25'.")
    settings = WatchSettings(
        url=url,
        steps=None if steps is None else Path(steps).expanduser(),
        duration_s=duration_s,
        slo=None if slo is None else parse_slo(slo, SLO_SHARE if slo_share is None else slo_share),
        model=model,
        gpu_hour_price=gpu_hour_price,
        kwh_price=kwh_price,
        shows_live=False,
    )
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "watch") if output is None else Path(output).expanduser()
        check_free(folder, force=False)
        capture_watch(settings, folder, RunOptions(label), stop or threading.Event())
        return analyze(folder)
