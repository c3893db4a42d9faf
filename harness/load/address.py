"""Where a server is, from its URL as people write it."""

import base64
import contextlib
import os
import re
import socket
from dataclasses import dataclass, field
from typing import Self
from urllib.parse import unquote, urlsplit

import psutil

from harness.analysis.base.errors import UsageError
from harness.analysis.base.secrets import remember
from harness.analysis.runfolder.load import Endpoint

KEY_VARIABLE = "OPENAI_API_KEY"
ROUTES: dict[Endpoint, str] = {"chat": "/chat/completions", "completions": "/completions"}
_EXAMPLE = "Write it as http://localhost:8000."
_TUNNELS = ("ssh", "sshd", "sshd-session", "autossh", "kubectl", "oc", "socat", "cloudflared")


@dataclass(frozen=True)
class ServerAddress:
    root: str  # where /metrics is
    api: str  # where /models is
    host: str
    port: int
    endpoint: Endpoint | None  # if the URL names one
    headers: dict[str, str] = field(repr=False)  # the key or the login

    @classmethod
    def parse(cls, url: str) -> Self:
        shown, url = without_login(url), url.strip()
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            port = parts.port
        except ValueError as error:
            raise UsageError(f"{shown} is not a URL: its host or port cannot be read.", _EXAMPLE) from error
        if parts.query or parts.fragment:
            raise UsageError("The URL cannot have a part after ? or #.", f"Leave it out; a key goes in {KEY_VARIABLE}.")
        if parts.scheme not in ("http", "https") or not parts.hostname or re.search(r"[\s\x00-\x1f]", url):
            raise UsageError(f"{shown} is not an http or https URL.", _EXAMPLE)
        path = parts.path.rstrip("/")
        endpoint = next((name for name, route in ROUTES.items() if path.endswith(route)), None)
        base = path.removesuffix(ROUTES[endpoint] if endpoint else "/models")
        api = base if base != path or re.search(r"/v\d[^/]*(/|$)", base) else f"{base}/v1"
        origin = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"
        login = f"{unquote(parts.username)}:{unquote(parts.password or '')}" if parts.username else None
        port = (443 if parts.scheme == "https" else 80) if port is None else port
        return cls(origin + api.removesuffix("/v1"), origin + api, parts.hostname, port, endpoint, _headers(login))

    def listening(self) -> bool:
        with contextlib.suppress(OSError, UnicodeError), socket.create_connection((self.host, self.port), timeout=2):
            return True
        return False

    def on_this_machine(self) -> bool:
        """Only this machine's own addresses can be bound."""
        with contextlib.suppress(OSError, UnicodeError):
            for family, kind, _, _, address in socket.getaddrinfo(self.host, 0, type=socket.SOCK_STREAM):
                with contextlib.suppress(OSError), socket.socket(family, kind) as probe:
                    probe.bind(address)
                    return True
        return False

    def is_tunnel(self) -> bool:
        """Whether the port here only forwards to another machine."""
        with contextlib.suppress(psutil.Error):
            ours = (one for one in psutil.net_connections("tcp") if one.laddr and one.laddr.port == self.port)
            return any(
                one.pid and one.status == "LISTEN" and psutil.Process(one.pid).name() in _TUNNELS for one in ours
            )
        return False


def without_login(url: str) -> str:
    return re.sub(r"^(\w+://)?.*@", r"\1", url.strip())


def _headers(login: str | None) -> dict[str, str]:
    if login:
        encoded = base64.b64encode(os.fsencode(login)).decode()
        for secret in (login, encoded):
            remember(secret, "the URL's login")
        return {"Authorization": f"Basic {encoded}"}
    if not (key := os.environ.get(KEY_VARIABLE, "").strip()):
        return {}
    if not (key.isascii() and key.isprintable()):
        raise UsageError(f"{KEY_VARIABLE} holds a character that no key has.", "Copy the key again.")
    remember(key, KEY_VARIABLE)
    return {"Authorization": f"Bearer {key}"}
