"""One open conversation: its history, which is all that it holds, and the request of its next turn."""

from typing import Any

import msgspec

from harness.load.client.drafts import PreparedRequest, TurnRecord
from harness.load.client.events import StreamEvent
from harness.load.client.messages import Order
from harness.load.client.stream import Answer
from harness.load.prompts import EarlyEnd


class KeptAnswer(Answer):
    """With what it said. As in any chat, reasoning is left out."""

    def __init__(self, asked_tokens: int, early_end: EarlyEnd) -> None:
        super().__init__(asked_tokens, early_end)
        self.token_ids: list[int] = []
        self._texts: list[str] = []

    @property
    def text(self) -> str:
        return "".join(self._texts).encode(errors="replace").decode()  # JSON can spell half a character

    def _take(self, event: StreamEvent, now_ns: int) -> None:
        super()._take(event, now_ns)
        if event.choices:
            choice = event.choices[0]
            text = choice.text or (choice.delta and choice.delta.content)
            if isinstance(text, str):
                self._texts.append(text)
            if isinstance(choice.token_ids, list):
                self.token_ids += choice.token_ids


class Talk:
    def __init__(self, order: Order, opening: PreparedRequest) -> None:
        assert opening.turn
        self._order, self._later = order, opening.shape.later
        self._number, self._turn = opening.number, opening.turn
        self._asked = opening.shape
        self._history: Any = opening.prompt
        self._history_tokens = 0  # by the server's count

    def hear(self, answer: KeptAnswer) -> None:
        writer, text = self._order.writer, answer.text
        prompt_tokens = answer.tokens.prompt or self._asked.prompt_tokens or writer.tokens_in(self._history)
        is_kept_whole = (text or answer.token_ids) and not answer.tokens.has_reasoning
        self._history_tokens = prompt_tokens + (answer.output_tokens if is_kept_whole else 0)
        self._history = writer.with_answer(self._history, text, answer.token_ids)

    def next_request(self) -> PreparedRequest:
        order, writer, before = self._order, self._order.writer, self._turn
        conversation, turn = before.conversation, before.turn + 1
        planned = self._later[turn - 2]
        new = writer.own_shape(planned.shape, conversation, turn)
        self._number += 1
        self._turn = TurnRecord(conversation, turn, before.turns)
        if planned.has_history:
            self._history = writer.continued(self._history, new, conversation, turn, order.salt)
            asked_before = (self._asked.prompt_tokens or 0) + self._asked.output_tokens
            self._asked = new._replace(prompt_tokens=new.prompt_tokens and asked_before + new.prompt_tokens)
            self._turn = self._turn._replace(history_tokens=self._history_tokens)
        else:
            self._history, self._asked = writer.prompt(new, conversation, order.salt, turn), new
        body = msgspec.json.encode(writer.request(self._history, new, conversation))
        return PreparedRequest(self._number, self._asked, body, self._turn, self._history)
