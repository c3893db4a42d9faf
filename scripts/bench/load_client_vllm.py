"""URL STREAMS REQUESTS TOKENS: prints the CPU and wall seconds that `vllm bench serve`'s request function takes.

It runs in vLLM's Python, with the event loop and the session that the command uses. Its statistics are left out.
"""

import asyncio
import importlib.util
import runpy
import sys
import time
from pathlib import Path

import aiohttp


async def main(url: str, streams: int, requests: int, tokens: int) -> None:
    package = importlib.util.find_spec("vllm")  # importing it would take many seconds
    assert package and package.origin
    client = runpy.run_path(str(Path(package.origin).parent / "benchmarks/lib/endpoint_request_func.py"))
    asked = client["RequestFuncInput"]("river " * 100, f"{url}/v1/completions", 100, tokens, "trivial")
    slots = asyncio.Semaphore(streams)
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=streams), trust_env=False) as session:

        async def chunks() -> int:
            async with slots:
                return 1 + len((await client["async_request_openai_completions"](asked, session)).itl)

        await chunks()
        cpu_before_s, began_s = time.process_time(), time.monotonic()
        total = sum(await asyncio.gather(*(chunks() for _ in range(requests))))
        assert total == requests * tokens
        print(time.process_time() - cpu_before_s, time.monotonic() - began_s)


asyncio.run(main(sys.argv[1], *map(int, sys.argv[2:])))
