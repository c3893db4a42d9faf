"""SOCKET STEP_MS: streams vLLM's chunks at almost no cost, one to each open stream per step. 0 does not wait."""

import asyncio
import functools
import json
import re
import socket
import sys
from collections.abc import Iterator
from typing import cast

import uvloop

STEP_S = float(sys.argv[2]) / 1e3
STREAMS: dict[asyncio.Transport, Iterator[bytes]] = {}


def framed(data: str) -> bytes:
    return f"{len(data) + 8:x}\r\ndata: {data}\n\n\r\n".encode()


@functools.cache
def answer(prompt_tokens: int, tokens: int, usage_each: bool) -> list[bytes]:
    def event(count: int, choices: list[object], with_usage: bool) -> bytes:
        usage = {"prompt_tokens": prompt_tokens, "total_tokens": prompt_tokens + count, "completion_tokens": count}
        head = {"id": "cmpl-0123456789abcdef", "object": "text_completion", "created": 1750000000, "model": "trivial"}
        whole = {**head, "choices": choices, "usage": usage if with_usage else None}
        return framed(json.dumps(whole, separators=(",", ":")))

    choice = {"index": 0, "text": " word", "logprobs": None, "finish_reason": None, "stop_reason": None}
    chunks = [event(count, [choice], usage_each) for count in range(1, tokens)]
    last = event(tokens, [choice | {"finish_reason": "length"}], usage_each) + event(tokens, [], True)
    return [*chunks, last + framed("[DONE]") + b"0\r\n\r\n"]


class Connection(asyncio.Protocol):
    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport, self.request = cast(asyncio.Transport, transport), b""

    def connection_lost(self, _: Exception | None) -> None:
        STREAMS.pop(self.transport, None)

    def data_received(self, data: bytes) -> None:
        self.request += data
        head, ended, body = self.request.partition(b"\r\n\r\n")
        length = re.search(rb"(?i)content-length: (\d+)", head)
        if not ended or (length and len(body) < int(length[1])):
            return
        self.request = b""
        if not body:
            self.transport.write(b'HTTP/1.1 200 OK\r\nContent-Length: 27\r\n\r\n{"data":[{"id":"trivial"}]}')
            return
        asked = json.loads(body)
        usage_each = "continuous_usage_stats" in asked["stream_options"]
        chunks = answer(len(asked["prompt"].split()), asked["max_tokens"], usage_each)
        head = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
        self.transport.write(head if STEP_S else head + b"".join(chunks))
        if STEP_S:
            STREAMS[self.transport] = iter(chunks)


async def main() -> None:
    await asyncio.get_running_loop().create_server(
        Connection, sock=socket.socket(fileno=int(sys.argv[1])), backlog=8192
    )
    while True:
        await asyncio.sleep(STEP_S or 60)
        for transport, chunks in list(STREAMS.items()):
            if chunk := next(chunks, None):
                transport.write(chunk)
            else:
                del STREAMS[transport]


uvloop.run(main())
