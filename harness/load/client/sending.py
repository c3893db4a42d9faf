"""Sends an order's requests, and keeps the row of each that has ended."""

import asyncio
from time import monotonic_ns
from typing import TypeVar

import aiohttp

from harness.analysis.runfolder.load import LoadRequest
from harness.load.client.drafts import PreparedRequest
from harness.load.client.messages import Order, Report, Start
from harness.load.client.request import fetch
from harness.load.client.stream import Answer

_Answer = TypeVar("_Answer", bound=Answer)


class Sender:
    def __init__(self, order: Order, start: Start, session: aiohttp.ClientSession) -> None:
        self._order, self._session = order, session
        self._to_unix_ns = start.unix_ns - start.monotonic_ns
        self._report = Report()

    async def send(self, draft: PreparedRequest, planned_ns: int, kind: type[_Answer]) -> tuple[_Answer, int]:
        """Also returns when it ended. One that is cancelled is recorded as such, and returns."""
        order = self._order
        answer, sent_ns = kind(draft.shape.output_tokens, order.writer.early_end), monotonic_ns()
        request_id = f"{order.salt}-{draft.number}"
        body = order.writer.named(draft.body, request_id)
        try:
            await fetch(answer, self._session, order.url, body, request_id, order.timeout_s)
        except asyncio.CancelledError:
            answer.close("cancelled", "its load was cut")
        answer.remove_echoes(draft.body)
        end_ns = monotonic_ns()
        self._record(draft, request_id, answer, planned_ns, sent_ns, end_ns)
        return answer, end_ns

    def take_report(self) -> Report:
        report, self._report = self._report, Report()
        return report

    def _record(
        self, draft: PreparedRequest, request_id: str, answer: Answer, planned_ns: int, sent_ns: int, end_ns: int
    ) -> None:
        order, times, to_unix = self._order, answer.times_ns, self._to_unix_ns
        number, shape = draft.number, draft.shape
        prompt_tokens, output_tokens = answer.tokens.prompt, answer.output_tokens
        estimated = bool(times) and not (prompt_tokens and answer.tokens.reported)
        if estimated:
            prompt_tokens = prompt_tokens or self._estimated_tokens(draft)
        conversation, turn, turns, parts = draft.turn or (None, None, None, None)
        packed = answer.tokens.pack(output_tokens)
        self._report.chunks += packed.data
        self._report.requests.append(
            LoadRequest(
                load=order.load,
                stage=order.stage,
                request=number,
                id=request_id,
                planned_ns=planned_ns + to_unix,
                sent_ns=sent_ns + to_unix,
                first_ns=times[0] + to_unix if times else None,
                last_ns=times[-1] + to_unix if times else None,
                end_ns=end_ns + to_unix,
                asked_prompt_tokens=shape.prompt_tokens,
                asked_output_tokens=shape.output_tokens,
                prompt_tokens=prompt_tokens,
                output_tokens=output_tokens,
                estimated=estimated,
                cached_tokens=answer.tokens.cached,
                chunks=packed.chunks,
                chunks_spread=packed.spread,
                finish_reason=answer.finish_reason,
                failure=answer.failure,
                http_status=answer.http_status,
                error=answer.error,
                first_tokens=packed.first_tokens,
                hidden_tokens=packed.hidden_tokens,
                conversation=conversation,
                turn=turn,
                turns=turns,
                reusable_tokens=parts.reusable(prompt_tokens) if parts else None,
                reuses=number - 1 if parts else None,
            )
        )

    def _estimated_tokens(self, draft: PreparedRequest) -> int:
        writer = self._order.writer
        if draft.turn:
            return draft.shape.prompt_tokens or writer.tokens_in(draft.prompt)
        return writer.estimate_tokens(draft.shape, draft.number)
