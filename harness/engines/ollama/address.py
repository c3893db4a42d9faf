"""Where the Ollama server is, from any spelling that OLLAMA_HOST may have."""

import ipaddress
import os
import re
from dataclasses import dataclass, field
from functools import cached_property
from urllib.parse import unquote

from harness.analysis.base.errors import UsageError
from harness.config.locality import is_own_host, runs_here

_DEFAULT_PORTS = {"": 11434, "http": 80, "https": 443}  # by the scheme as it is written
_HOST_AND_PORT = re.compile(r"(?:\[(?P<v6>[^\]]+)\]|(?P<name>[\w.\-]*))(?::(?P<port>[0-9]{0,5}))?")
_PATH = re.compile(r"[\w\-./~%]*")
_WRITE_IT = "Write it as HOST, HOST:PORT, :PORT or http[s]://HOST[:PORT][/PATH]."


@dataclass(frozen=True)
class Address:
    url: str  # without credentials, so it may be shown and stored
    host: str
    port: int
    credentials: tuple[str, str] | None = field(default=None, repr=False)

    @cached_property
    def local(self) -> bool:
        """The server shares this machine's GPUs."""
        return runs_here(self.host, self.port)

    @cached_property
    def may_use_proxy(self) -> bool:
        """A proxy cannot reach our loopback, be it a tunnel's end, and would add its own latency."""
        return not is_own_host(self.host)


def server_address(option: str | None) -> Address:
    """The profile's `ollama.host`, else OLLAMA_HOST, else Ollama's default."""
    if option:
        return _parse(option, "ollama.host")
    return _parse(os.environ.get("OLLAMA_HOST", ""), "OLLAMA_HOST")


def _parse(text: str, source: str) -> Address:
    text = text.strip().strip("\"'").strip()
    scheme, rest = text.split("://", 1) if "://" in text else ("", text)
    login, _, rest = rest.rpartition("@")
    place, _, path = rest.partition("/")
    scheme = scheme.lower()
    if not scheme and place == "ollama.com":  # Ollama's own client makes this exception
        scheme = "https"
    if scheme not in _DEFAULT_PORTS:
        raise UsageError(f"{source} is not a server's address: {rest!r} has an unknown scheme.", _WRITE_IT)
    found = _host_and_port(place, _DEFAULT_PORTS[scheme])
    if not found or not _PATH.fullmatch(path):
        raise UsageError(f"{source} is not a server's address: {rest!r}.", _WRITE_IT)
    host, port = found
    bracketed = f"[{host}]" if ":" in host else host
    url = f"{scheme or 'http'}://{bracketed}:{port}/{path}".rstrip("/")
    return Address(url, host, port, _credentials(login))


def _host_and_port(place: str, default_port: int) -> tuple[str, int] | None:
    is_bare_v6 = ":" in place and _ip(place)
    match = _HOST_AND_PORT.fullmatch(f"[{place}]" if is_bare_v6 else place)
    if not match or (match["v6"] and not _ip(match["v6"])):
        return None
    port = int(match["port"] or default_port)
    if not 0 < port < 2**16:
        return None
    return _connectable(match["v6"] or match["name"]), port


def _connectable(host: str) -> str:
    """A server can listen on no host in particular, but not every system lets a client connect there."""
    if not host:
        return "127.0.0.1"
    ip = _ip(host)
    if ip and ip.is_unspecified:
        return "127.0.0.1" if ip.version == 4 else "::1"
    return host.lower()


def _credentials(login: str) -> tuple[str, str] | None:
    if not login:
        return None
    user, _, password = login.partition(":")
    return unquote(user), unquote(password)


def _ip(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None
