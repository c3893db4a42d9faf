"""Mends the invalid JSON that the torch profiler writes: it escapes no name, and prints floats as C does."""

import json
import re

# In the profiler's own order of keys, the key after a name shows where the name ends, whatever quotes it holds.
_NAME = re.compile(
    r'("ph":\s*"\w",\s*"cat":\s*"\w*",\s*"name":\s*")((?:(?!"(?:ph|tid|ts|dur|args)":).)*?)(?=",\s*"pid":)', re.DOTALL
)
_STRING = r'"(?:[^"\\\x00-\x1f]++|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*+"'
_SOUND = rf'(?:{_STRING}|[^"nNiI-]++|-(?![nNiI])|null)*+'
_FAULT = re.compile(
    rf'({_SOUND})(?:(?P<number>-?(?i:nan|inf(?:inity)?))|"(?P<text>(?:[^"\\]|\\.)*+)"|(?P<rest>.*))', re.DOTALL
)


def mended(text: str) -> str:
    """Valid JSON stays as it is, and so does all from the first fault of another kind."""
    return _FAULT.sub(_without_fault, _NAME.sub(lambda match: match[1] + _escaped(match[2]), text))


def _without_fault(match: re.Match[str]) -> str:
    if match["number"]:
        return match[1] + "null"
    return match[0] if match["text"] is None else f'{match[1]}"{_escaped(match["text"])}"'


def _escaped(text: str) -> str:
    return text if re.fullmatch(_STRING, f'"{text}"') else json.dumps(text)[1:-1]
