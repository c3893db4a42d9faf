"""Reads prompts from a text or JSONL file."""

import functools
import json
from pathlib import Path

from harness.analysis.base.errors import UsageError
from harness.analysis.base.textfile import read_text

_KEYS = ("prompt", "text", "input_text")


@functools.cache
def read_prompts(path: Path) -> list[str]:
    """A `.jsonl` file has one prompt per line. Any other file is one prompt as a whole."""
    text = read_text(path, "prompt file")
    if path.suffix.lower() in (".jsonl", ".ndjson"):
        lines = enumerate(text.split("\n"), 1)
        prompts = [_prompt(line, f"{path}, line {number}") for number, line in lines if line.strip()]
    else:
        prompts = [text.strip()] if text.strip() else []
    if not prompts:
        raise UsageError(f"The prompt file {path} is empty.", "Put a prompt in it.")
    return prompts


def _prompt(line: str, where: str) -> str:
    remedy = 'Write each line as {"prompt": "..."}.'
    try:
        value = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{where} is not JSON: {getattr(error, 'msg', error)}.", remedy) from error
    if isinstance(value, dict):
        fields = {key.strip().lower(): field for key, field in value.items()}
        value = next((fields[key] for key in _KEYS if key in fields), None)
    if not isinstance(value, str) or not value.strip():
        raise UsageError(f"{where} has no text under {', '.join(_KEYS)}.", remedy)
    return value.encode(errors="replace").decode()  # JSON can spell half a surrogate pair, which no tokenizer takes
