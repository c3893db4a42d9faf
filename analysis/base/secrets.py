"""Tells the secrets in an environment from the rest, and masks them in text."""

import os
import re
from collections.abc import Mapping

_SECRET_NAME = re.compile(
    r"(TOKEN|SECRET|PASSWORD|PASSWD|PASSPHRASE|CREDENTIALS?|APIKEY)(_|$)|(^|_)(KEY|AUTH|PASS|PAT)(_ID)?$", re.IGNORECASE
)
_URL_LOGIN = re.compile(r"(?<=://)[^/\s]+(?=@)|(?<![^\s=])[\w.%-]+:[^/\s@]+(?=@[\w\[])")
_KNOWN_TOKEN = re.compile(r"\bhf_[A-Za-z0-9]{30,}")
_SHORTEST = 8  # a shorter value, such as "1" or "false", would match innocent text
_MASK = "***"


def split_environment() -> tuple[dict[str, str], dict[str, str]]:
    """The environment as (harmless, secret)."""
    secret = {name: value for name, value in os.environ.items() if is_secret(name, value)}
    return {name: value for name, value in os.environ.items() if name not in secret}, secret


def redact(text: str) -> str:
    for value in secret_values(split_environment()[1]):
        text = text.replace(value, _MASK)
    return _KNOWN_TOKEN.sub(_MASK, _URL_LOGIN.sub(_MASK, text))


def is_secret(name: str, value: str) -> bool:
    return bool(_SECRET_NAME.search(name) or _URL_LOGIN.search(value) or _KNOWN_TOKEN.search(value))


def secret_values(secret: Mapping[str, str]) -> list[str]:
    """Longest first. A variable such as HF_TOKEN_PATH names a file, and paths are worth keeping in a log."""
    values = {value for value in secret.values() if len(value) >= _SHORTEST and not os.path.exists(value)}  # noqa: PTH110
    return sorted(values, key=len, reverse=True)
