"""What to do about each flaw of a trace, in the terms of the profiler that recorded it."""

from dataclasses import dataclass

from harness.analysis.schema.trace import Profiler


@dataclass(frozen=True)
class Remedies:
    nothing_recorded: str
    no_kernels: str
    process_without_kernels: str
    steps_without_kernels: str
    graphs_without_kernels: str
    missing_launches: str
    invalid_times: str
    no_clock: str


REMEDIES: dict[Profiler, Remedies] = {
    "nsys": Remedies(
        nothing_recorded="Check that the program ran, and reached cudaProfilerStart if a capture range was set.",
        no_kernels="On a GPU, record with `-t cuda,nvtx` and an nsys that is as new as the driver.",
        process_without_kernels="let it exit normally or call cudaProfilerStop, and trace a forked process with "
        "--trace-fork-before-exec=true.",
        steps_without_kernels="A process that is killed, or is forked and ends with os._exit, loses what nsys has not "
        "saved: have it synchronize and call cudaProfilerStop first.",
        graphs_without_kernels="Record with --cuda-graph-trace=node, and start nsys before the graphs are captured.",
        missing_launches="Open the capture before the work is queued, and keep the table of CUDA calls in the export.",
        invalid_times="Export the report again.",
        no_clock="Export the whole report.",
    ),
    "torch": Remedies(
        nothing_recorded="Check that work ran while the profiler was on. Of a server's files, give the workers'.",
        no_kernels="On a GPU, record with ProfilerActivity.CUDA, and with no other profiler attached.",
        process_without_kernels="record it with ProfilerActivity.CUDA, and with no other profiler attached.",
        steps_without_kernels="Call torch.cuda.synchronize() before the profiler stops, or record fewer steps.",
        graphs_without_kernels="Some ROCm 7.2 stacks drop a graph's kernels: record with another release, or with "
        "graphs off (vLLM's --enforce-eager, SGLang's --disable-cuda-graph).",
        missing_launches="Call torch.cuda.synchronize() before the profiler starts, and keep the cuda_runtime and "
        "cuda_driver events in the file.",
        invalid_times="Record the trace again.",
        no_clock="Keep baseTimeNanoseconds in the file.",
    ),
}
