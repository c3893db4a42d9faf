"""two_servers.py PORT VLLM_COMMAND...: a prefill server and a decode server, behind a proxy that renames requests."""

import json
import os
import socket
import subprocess
import sys
import time
import urllib.request
import uuid
from pathlib import Path

from aiohttp import ClientSession, web

CONNECTOR = {"kv_connector": "SlowConnector", "kv_connector_module_path": "slow_connector", "kv_role": "kv_consumer"}


def start(*flags):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    paths = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))
    server = subprocess.Popen([*sys.argv[2:], f"--port={port}", *flags], env=os.environ | {"PYTHONPATH": paths})
    return server, f"http://127.0.0.1:{port}"


def wait_for(server, url):
    while server.poll() is None:
        try:
            return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{url}/health").close()
        except OSError:
            time.sleep(0.2)
    sys.exit("A server ended.")


async def forward(request):
    body, headers = await request.read(), {"X-Request-Id": str(uuid.uuid4()), "Content-Type": "application/json"}
    async with ClientSession(headers=headers) as session:
        if request.path == "/v1/completions":
            prompt = json.loads(body) | {"max_tokens": 1, "min_tokens": 0, "stream": False, "stream_options": None}
            await (await session.post(prefill[1] + request.path, json=prompt)).read()
        answer = await session.request(request.method, decode[1] + request.path, data=body)
        response = web.StreamResponse(status=answer.status, headers={"Content-Type": answer.content_type})
        await response.prepare(request)
        async for chunk in answer.content.iter_any():
            await response.write(chunk)
        return response


prefill, decode = start(), start("--kv-transfer-config", json.dumps(CONNECTOR))
wait_for(*prefill)
wait_for(*decode)
app = web.Application()
app.router.add_route("*", "/{path:.*}", forward)
web.run_app(app, host="127.0.0.1", port=int(sys.argv[1]))
