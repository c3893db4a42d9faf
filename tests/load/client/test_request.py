"""Answers that break off, on a socket that the test writes to itself."""

import asyncio
import contextlib
import socket
import struct
import subprocess
import sys

import pytest

from harness.load.client.request import fetch, new_session
from harness.load.client.stream import Answer

HEAD = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"


def chunk(data):
    return b"%x\r\n%s\r\n" % (len(data), data)


TOKEN, DONE = chunk(b'data: {"choices": [{"text": "a"}]}\n\n'), chunk(b"data: [DONE]\n\n")


def answered(serve):
    """`serve` gets the server's end once the request has come. While it does not await, the client reads nothing."""

    async def exchange():
        loop, answer = asyncio.get_running_loop(), Answer(20)
        with socket.create_server(("127.0.0.1", 0)) as listener:
            listener.setblocking(False)
            async with new_session({}) as session:
                url = f"http://127.0.0.1:{listener.getsockname()[1]}"
                client = asyncio.create_task(fetch(answer, session, url, b"{}", "id", 600))
                with (await loop.sock_accept(listener))[0] as end:
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    request = b""
                    while not request.endswith(b"{}"):
                        request += await loop.sock_recv(end, 4096)
                    await serve(end, answer, client)
                    with contextlib.suppress(asyncio.CancelledError):
                        await client
        return answer

    return asyncio.run(exchange())


async def begin(end, answer):
    end.sendall(HEAD + TOKEN)
    while not answer.times_ns:
        await asyncio.sleep(0)


@pytest.mark.parametrize("resets", [False, True])
@pytest.mark.parametrize("has_begun", [False, True])
@pytest.mark.parametrize(("last", "failure"), [(b"", "cut"), (TOKEN[:20], "cut"), (DONE, None)])
def test_a_break_keeps_the_tokens_that_came_with_it(resets, has_begun, last, failure):
    async def serve(end, answer, _):
        if has_begun:
            await begin(end, answer)
        end.sendall((b"" if has_begun else HEAD + TOKEN) + TOKEN * 2 + last)
        if resets:
            end.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        end.close()

    answer = answered(serve)
    assert (len(answer.times_ns), answer.failure) == (3, failure)


def test_a_cancellation_keeps_the_tokens_that_it_overtakes():
    async def serve(end, answer, client):
        await begin(end, answer)
        end.sendall(TOKEN * 2)
        asyncio.get_running_loop().call_later(0, client.cancel)  # after the socket is read, and before the task wakes

    assert len(answered(serve).times_ns) == 3


def test_a_sending_process_imports_nothing_heavy():
    code = "import sys, harness.load.client.process; print(*sys.modules)"
    modules = set(subprocess.check_output([sys.executable, "-P", "-c", code], text=True).split())
    assert not modules & {"numpy", "pandas", "pydantic", "httpx", "psutil", "rich", "dateutil"}
    assert "harness.analysis.traffic.replay" not in modules
