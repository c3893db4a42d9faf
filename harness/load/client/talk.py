"""One open conversation: its history, which is all that it holds, and the request of its next turn."""

from typing import Any

import msgspec

from harness.load.client.drafts import PreparedRequest, TurnRecord, TurnTokens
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
        self._history: Any = opening.prompt
        self._asked_tokens = opening.shape.prompt_tokens or 0  # of the history, as the load counts them
        self._counted = TurnTokens(0, 0, 0)

    def hear(self, answer: KeptAnswer) -> None:
        """What is left of an answer without its reasoning stands at another place, so no cache has it."""
        writer, text = self._order.writer, answer.text
        prompt_tokens = answer.tokens.prompt or self._asked_tokens or writer.tokens_in(self._history)
        is_whole = (text or answer.token_ids) and not answer.tokens.has_reasoning
        self._counted = TurnTokens(prompt_tokens, answer.output_tokens if is_whole else 0, 0)
        self._history = writer.with_answer(self._history, text, answer.token_ids)
        if self._asked_tokens:
            self._asked_tokens += self._counted.answer or len(text.split())

    def next_request(self) -> PreparedRequest:
        writer, salt = self._order.writer, self._order.salt
        conversation, turn = self._turn.conversation, self._turn.turn + 1
        planned = self._later[turn - 2]
        new = writer.own_shape(planned.shape, conversation, turn)
        new_tokens, parts = new.prompt_tokens or 0, None
        if planned.has_history:
            self._history = writer.continued(self._history, new, conversation, turn, salt)
            self._asked_tokens, parts = self._asked_tokens + new_tokens, self._counted._replace(new=new_tokens)
        else:
            self._history, self._asked_tokens = writer.prompt(new, conversation, salt, turn), new_tokens
        self._number, self._turn = self._number + 1, TurnRecord(conversation, turn, self._turn.turns, parts)
        body = msgspec.json.encode(writer.request(self._history, new, conversation))
        whole = new._replace(prompt_tokens=self._asked_tokens or None)
        return PreparedRequest(self._number, whole, body, self._turn, self._history)
