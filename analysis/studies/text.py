"""The text cases: each scenario whose prompt somebody wrote, with prefill and decode apart."""

from collections.abc import Callable

from harness.analysis.base.stats import Stats, known, over_requests
from harness.analysis.runfolder.records import Request
from harness.analysis.schema.studies import TextCase, TextCases
from harness.analysis.studies.case import StudyCase, StudyInput, per_second, phase_times_ms


def text_cases(run: StudyInput) -> TextCases | None:
    in_no_other_study = (c for c in run.cases if c.plan.use_cache and not (c.plan.experiment or c.plan.inspect))
    engine, chosen = run.engine, [case for case in in_no_other_study if case.plan.prompt or case.plan.prompt_file]
    if not chosen:
        return None
    return TextCases(
        model=engine["model"]["name"],
        random_weights=engine["model"]["random_weights"],
        dtype=engine["model"]["dtype"],
        quantization=engine["model"]["quantization"],
        device=engine["device"],
        load_s=engine["load_s"],
        weight_bytes=engine["model"]["weight_bytes"],
        gpu_allocated_bytes=engine["allocated_bytes"],
        gpu_reserved_bytes=engine["reserved_bytes"],
        gpu_total_bytes=max(known(case.cell["memory"]["gpu_total_bytes"] for case in chosen), default=None),
        cases=list(map(_text_case, chosen)),
    )


def _text_case(case: StudyCase) -> TextCase:
    def stats(figure: Callable[[Request], float | None]) -> Stats | None:
        return over_requests(map(figure, generation.requests) for generation in case.generations)

    memory, first = case.cell["memory"], next(r for g in case.generations for r in g.requests)
    return TextCase(
        name=case.cell["scenario"],
        batch_size=case.cell["batch_size"],
        runs=len(case.generations),
        output_limit=case.plan.output_tokens,
        input_tokens=stats(lambda r: r.prompt_tokens),
        output_tokens=stats(lambda r: r.output_tokens),
        time_ms=stats(lambda r: r.e2e_ms),
        tokens_per_s=stats(lambda r: per_second(r.output_tokens, r.e2e_ms)),
        prefill_ms=stats(lambda r: phase_times_ms(r)[0]),
        prefill_tokens_per_s=stats(lambda r: per_second(r.prompt_tokens, phase_times_ms(r)[0])),
        decode_ms=stats(lambda r: phase_times_ms(r)[1]),
        decode_tokens_per_s=stats(lambda r: per_second(r.output_tokens and r.output_tokens - 1, phase_times_ms(r)[1])),
        energy_j=case.cell["energy_j"],
        gpu_allocated_bytes=memory["torch_peak_allocated_bytes"],
        gpu_reserved_bytes=memory["torch_peak_reserved_bytes"],
        process_rss_bytes=memory["process_rss_bytes"],
        input_text=first.input_text,
        output_text=first.output_text,
    )
