"""Where the Ollama server is, from any spelling that OLLAMA_HOST may have."""

import ipaddress
import os
import re
import socket
from dataclasses import dataclass, field
from urllib.parse import unquote

import psutil

from harness.analysis.base.errors import UsageError

_DEFAULT_PORTS = {"": 11434, "http": 80, "https": 443}  # by the scheme as it is written
_HOST_AND_PORT = re.compile(r"(?:\[(?P<v6>[^\]]+)\]|(?P<name>[\w.\-]*))(?::(?P<port>[0-9]{0,5}))?")


@dataclass(frozen=True)
class Address:
    url: str  # without credentials, so it may be shown and stored
    local: bool  # the server shares this machine's GPUs
    credentials: tuple[str, str] | None = field(default=None, repr=False)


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
    match = _HOST_AND_PORT.fullmatch(f"[{place}]" if ":" in place and _ip(place) else place)
    if (
        not match
        or scheme not in _DEFAULT_PORTS
        or (match["v6"] and not _ip(match["v6"]))
        or (match["port"] and not 0 < int(match["port"]) < 2**16)
        or not re.fullmatch(r"[\w\-./~%]*", path)
    ):
        raise UsageError(
            f"{source} is not a server's address: {rest!r}{' has an unknown scheme' * (scheme not in _DEFAULT_PORTS)}.",
            "Write it as HOST, HOST:PORT, :PORT or http[s]://HOST[:PORT][/PATH].",
        )
    host = (match["v6"] or match["name"] or "127.0.0.1").lower()
    if (ip := _ip(host)) and ip.is_unspecified:  # a server listens there; a client cannot connect there everywhere
        host = "127.0.0.1" if ip.version == 4 else "::1"
    port = int(match["port"] or _DEFAULT_PORTS[scheme])
    url = f"{scheme or 'http'}://{f'[{host}]' if ':' in host else host}:{port}/{path}".rstrip("/")
    user, _, password = login.partition(":")
    return Address(url, _is_local(host), (unquote(user), unquote(password)) if login else None)


def _ip(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


def _is_local(host: str) -> bool:
    if ip := _ip(host):
        own = {_ip(entry.address) for entries in psutil.net_if_addrs().values() for entry in entries}
        return ip.is_loopback or ip in own
    return host in ("localhost", socket.gethostname().lower()) or host.endswith(".localhost")
