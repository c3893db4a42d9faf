"""Keeps the environment's tokens out of all that we write.

An nsys report stores the environment that nsys and its target started with. So both start without the tokens, and
the target receives them over a socket.
"""

import os
import re
from collections.abc import Mapping
from pathlib import Path

_SECRET_NAME = re.compile(
    r"(TOKEN|SECRET|PASSWORD|PASSWD|PASSPHRASE|CREDENTIALS?|APIKEY)(_|$)|(^|_)(KEY|AUTH|PASS|PAT)(_ID)?$", re.IGNORECASE
)
_URL_LOGIN = re.compile(r"(?<=://)[^/\s]+(?=@)|(?<![^\s=])[\w.%-]+:[^/\s@]+(?=@[\w\[])")
_KNOWN_TOKEN = re.compile(r"\bhf_[A-Za-z0-9]{30,}")
_SHORTEST = 8  # a shorter value, such as "1" or "false", would match innocent text
_MASK = "***"
_BLOCK_BYTES = 2**24


def split_environment() -> tuple[dict[str, str], dict[str, str]]:
    """The environment as (harmless, secret)."""
    secret = {name: value for name, value in os.environ.items() if _is_secret(name, value)}
    return {name: value for name, value in os.environ.items() if name not in secret}, secret


def redact(text: str) -> str:
    for value in _values(split_environment()[1]):
        text = text.replace(value, _MASK)
    return _KNOWN_TOKEN.sub(_MASK, _URL_LOGIN.sub(_MASK, text))


def scrub(path: Path) -> list[str]:
    """Overwrite tokens in a file with stars of the same length, which keeps a database valid. Returns their names."""
    secret = split_environment()[1]
    values = [os.fsencode(value) for value in _values(secret)]
    found: set[bytes] = set()
    with path.open("r+b") as file:
        for start in range(0, path.stat().st_size if values else 0, _BLOCK_BYTES):
            file.seek(start)
            block = file.read(_BLOCK_BYTES + len(values[0]))
            if here := [value for value in values if value in block]:
                for value in here:
                    block = block.replace(value, b"*" * len(value))
                file.seek(start)
                file.write(block)
                found.update(here)
    return sorted(name for name, value in secret.items() if os.fsencode(value) in found)


def _is_secret(name: str, value: str) -> bool:
    return bool(_SECRET_NAME.search(name) or _URL_LOGIN.search(value) or _KNOWN_TOKEN.search(value))


def _values(secret: Mapping[str, str]) -> list[str]:
    """Longest first. A variable such as HF_TOKEN_PATH names a file, and paths are worth keeping in a log."""
    values = {value for value in secret.values() if len(value) >= _SHORTEST and not os.path.exists(value)}  # noqa: PTH110
    return sorted(values, key=len, reverse=True)
