"""Puts the hook into a vLLM that the user's own script or server starts. Nothing here may take that vLLM down."""

import json
import os
from pathlib import Path
from typing import Any

import vllm

from harness.analysis.base.errors import HarnessError
from harness.analysis.runfolder.files import ENGINE_INFO
from harness.engines.vllm import layout
from harness.engines.vllm.inside import admission, hook, jit, outcomes
from harness.environment import RUN_DIR
from harness.steplog.faults import or_go_on
from harness.steplog.speculating import SpeculatingLogWriter

_REPLICA = "_harness_replica"  # on the worker that logs its engine's steps
_NO_STEPS = "The server's steps are not recorded"


def install(*, named: bool, recorded: bool) -> None:
    """Steps are `named` by ranges, and `recorded` in the run folder."""
    try:
        layout.check_version(vllm.__version__)
        from vllm.v1.worker.worker_base import WorkerBase, WorkerWrapperBase

        layout.require(WorkerBase, "execute_model", "sample_tokens")
        layout.require(WorkerWrapperBase, "execute_model", "initialize_from_config")
    except (HarnessError, ImportError) as error:
        hook.report(error if isinstance(error, HarnessError) else layout.unknown_layout(error))
        return
    execute_model, initialize = WorkerWrapperBase.execute_model, WorkerWrapperBase.initialize_from_config
    folder = Path(os.environ[RUN_DIR]) if RUN_DIR in os.environ else None

    def initialize_and_describe(wrapper: Any, *args: Any, **kwargs: Any) -> Any:
        result = initialize(wrapper, *args, **kwargs)  # it makes the KV cache, and settles the CUDA graphs' mode
        if folder and folder.is_dir():  # a worker on another machine has no such folder
            with or_go_on("The model is not recorded"):
                _describe(wrapper.worker, folder)
            if recorded:
                with or_go_on(_NO_STEPS):
                    _claim_files(wrapper.worker, folder)
        return result

    # Only the scheduler's steps come through the wrapper. The dummy runs of start-up call the worker itself, earlier.
    def execute_hooked(wrapper: Any, *args: Any, **kwargs: Any) -> Any:
        if not hook.is_attached(wrapper.worker):
            step_hook = hook.attach(wrapper.worker)
            step_hook.named = named
            if folder and hasattr(wrapper.worker, _REPLICA):
                with or_go_on(_NO_STEPS):
                    step_hook.listener = _start_log(wrapper.worker, folder)
            if recorded and folder and folder.is_dir():
                with or_go_on("Compilations of kernels are not recorded"):
                    step_hook.compiles = jit.watch_compilations(folder)
        return execute_model(wrapper, *args, **kwargs)

    WorkerWrapperBase.execute_model, WorkerWrapperBase.initialize_from_config = execute_hooked, initialize_and_describe
    if recorded:
        with or_go_on("When requests reach the engine is not recorded"):
            from harness.engines.vllm.inside.arrivals import stamp_arrivals

            stamp_arrivals()
        with or_go_on("Why requests wait is not recorded"):
            admission.watch_admission()
        with or_go_on("Accepted tokens are not recorded"):
            outcomes.watch_outcomes()


def _describe(worker: Any, folder: Path) -> None:
    """Each worker adds a line, in one write. `harness.capture.hook_reports` joins them."""
    from harness.engines.vllm.describe import describe
    from harness.engines.vllm.inside.extension import worker_facts

    config = worker.vllm_config
    engine = describe(config, config.model_config.model, [worker_facts(worker)], None)
    line = json.dumps({"rank": worker.rank, "ranks": config.parallel_config.world_size, "engine": engine}, default=str)
    with (folder / ENGINE_INFO).open("ab", buffering=0) as file:
        file.write(f"{line}\n".encode())


def _claim_files(worker: Any, folder: Path) -> None:
    """Each data-parallel engine has a rank 0 of its own. One that never gets a step has files too."""
    from harness.steplog.writer import claim_replica

    if worker.rank == 0 and not hasattr(worker, _REPLICA):
        setattr(worker, _REPLICA, claim_replica(folder))


def _start_log(worker: Any, folder: Path) -> hook.StepListener:
    from harness.engines.vllm.inside.adapter import StepLogAdapter
    from harness.steplog.clock import clock_of
    from harness.steplog.writer import StepLogWriter

    replica, clock = getattr(worker, _REPLICA), clock_of(worker.device)
    if worker.vllm_config.speculative_config:
        return _start_speculating_log(worker, SpeculatingLogWriter(folder, replica, clock))
    writer = StepLogWriter(folder, replica, clock)
    writer.start()
    return StepLogAdapter(writer)


def _start_speculating_log(worker: Any, writer: SpeculatingLogWriter) -> hook.StepListener:
    from harness.engines.vllm.inside.adapter import SpeculatingLogAdapter
    from harness.engines.vllm.inside.drafter import on_draft

    with or_go_on("The draft's time is not recorded"):
        on_draft(worker.model_runner, writer.draft_began)
    writer.start()
    return SpeculatingLogAdapter(writer)
