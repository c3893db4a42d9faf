"""Reads a file of prompts, as far as a run needs it: JSON, JSON lines, CSV, or one text."""

import hashlib
import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.analysis.base.errors import UsageError
from harness.analysis.base.recordfile import CsvRules, FileRecord, JsonRules, csv_records, find_header, json_records
from harness.analysis.base.textfile import read_text, text_chunks
from harness.config.promptchoice import field_at
from harness.config.promptentry import AS_ONE_PROMPT, Prompt, read_entry, request_fields
from harness.config.promptfields import ENTRY_REMEDY, HEADING_KEYS, BadEntry, by_key, field_key, is_sent, named

_LIST_KEYS = ("prompts", "data", "requests")  # of a JSON file that is one object
_NESTED_KEYS = ("paragraphs", "qas")  # SQuAD's articles have paragraphs, and those have questions
# Every run reads this far, so that runs of different sizes have the same prompts.
_USUAL_PROMPTS, _USUAL_CHARACTERS = 10_000, 2**25
_MOST_CHARACTERS = 2**28  # each process that sends requests holds a copy


@dataclass(frozen=True)
class PromptFile:
    prompts: list[Prompt]
    is_whole: bool  # else the file has more

    def unsent_characters(self) -> dict[str, int]:
        """The most that an entry has in each field that is not sent, the largest first."""
        most: dict[str, int] = {}
        for prompt in self.prompts:
            for key, characters in prompt.unsent_characters.items():
                most[key] = max(characters, most.get(key, 0))
        return {key: most[key] for key in sorted(most, key=lambda key: -most[key]) if key}

    def digest(self) -> str:
        """The same for the same prompts, however their file spells them."""
        digest = hashlib.sha256()
        for prompt in self.prompts:
            sent: list[object] = [prompt.as_chat(), prompt.options, prompt.output_tokens]
            sent += [[turn.as_chat(), turn.output_tokens, turn.delay_s] for turn in prompt.later]
            digest.update(json.dumps(sent, sort_keys=True).encode())
        return digest.hexdigest()[:16]


def read_prompts(path: Path, needed: int = 0, prompt_fields: Sequence[str] = ()) -> PromptFile:
    """The start of a large file, with `needed` prompts if they fit in memory."""
    prompts: list[Prompt] = []
    names = [".".join(map(field_key, name.split("."))) for name in prompt_fields]
    characters, is_whole, unseen = 0, True, set(names)
    for prompt in _prompts(path, names, unseen):
        has_usual = len(prompts) >= _USUAL_PROMPTS or characters >= _USUAL_CHARACTERS
        if (has_usual and len(prompts) >= needed) or characters >= _MOST_CHARACTERS:
            is_whole = False
            break
        prompts.append(prompt)
        characters += max(len(prompt.text), sum(len(turn.text) for turn in prompt.turns))
    if not prompts:
        raise UsageError(f"The prompt file {path} has no prompt.", "Put a prompt in it.")
    if unseen:
        raise UsageError(f"No entry that was read from {path} has {named(sorted(unseen))}.", "Correct --prompt-fields.")
    return PromptFile(prompts, is_whole)


def _prompts(path: Path, names: Sequence[str], unseen: set[str]) -> Iterator[Prompt]:
    """Takes each of the prompt's `names` out of `unseen` once an entry has it."""
    for entry in _entries(path, [name.partition(".")[0] for name in names]):
        try:
            unseen -= {name for name in unseen if field_at(request_fields(entry.value)[0], name) is not None}
            if prompt := read_entry(entry.value, names):
                yield prompt
        except BadEntry as error:
            raise UsageError(f"{path}, {entry.place} {error.cause}.", error.remedy) from error
        except RecursionError as error:
            raise UsageError(f"{path}, {entry.place} is nested too deeply.", ENTRY_REMEDY) from error


def _entries(path: Path, chosen: Sequence[str]) -> Iterable[FileRecord]:
    """The file's suffix says what it holds. A file of no known suffix is one prompt as a whole."""
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix not in (".json", ".jsonl", ".ndjson", ".csv", ".tsv"):
        return [FileRecord(_not_blank(read_text(path, "prompt file"), path).strip(), 1)]
    rest = text_chunks(path, "prompt file")
    start = _not_blank(next(rest, ""), path)
    chunks = itertools.chain([start], rest)
    if suffix in (".csv", ".tsv"):
        return _csv_entries(start, chunks, path, "\t,;" if suffix == ".tsv" else ",;\t", chosen)
    return _json_entries(chunks, path, chosen)


def _not_blank(text: str, path: Path) -> str:
    if not text or text.isspace():
        raise UsageError(f"The prompt file {path} is empty.", "Put a prompt in it.")
    return text


def _json_entries(chunks: Iterable[str], path: Path, chosen: Sequence[str]) -> Iterator[FileRecord]:
    """Arrays and lines are saved under either suffix, so the content decides."""
    for record in json_records(chunks, path, ENTRY_REMEDY, JsonRules(is_part=_is_message)):
        yield from _unwrapped(record, _NESTED_KEYS if record.entry else _LIST_KEYS + _NESTED_KEYS, chosen)


def _unwrapped(record: FileRecord, list_keys: tuple[str, ...], chosen: Sequence[str]) -> Iterator[FileRecord]:
    """The entries of an object that wraps a list of them. Each gets what stands beside the list, such as a context."""
    fields = by_key(record.value)
    list_key = next((key for key in list_keys if isinstance(fields.get(key), list) and key not in chosen), None)
    if not list_key:
        yield record
        return
    listed = fields.pop(list_key)
    shared = {key: value for key, value in fields.items() if is_sent(key) or key in chosen}
    if listed and _is_message(listed[0]):
        yield FileRecord(shared | {"messages": listed}, record.line)
        return
    for entry in record.entries(listed):
        if shared:
            entry.value = shared | (by_key(entry.value) or {"prompt": entry.value})
        entry.entry = record.entry or entry.entry
        yield from _unwrapped(entry, _NESTED_KEYS, chosen)


def _is_message(value: Any) -> bool:
    fields = by_key(value)
    return "role" in fields and "content" in fields


def _csv_entries(
    start: str, chunks: Iterable[str], path: Path, delimiters: str, chosen: Sequence[str]
) -> Iterator[FileRecord]:
    headings = chosen or HEADING_KEYS
    rules = CsvRules(delimiters, field_key, lambda keys: any(key in headings for key in keys), holds_prose=True)
    header = find_header(start, rules)
    if not header:
        first_line = start.strip().partition("\n")[0]
        raise UsageError(
            f"{path} has no column named {', '.join(headings)}. It begins {first_line!r:.120}.",
            f"Name the column of prompts `prompt` in a header, or with --prompt-fields. {AS_ONE_PROMPT}",
        )
    if twice := [key for key in set(header.keys) if (is_sent(key) or key in chosen) and header.keys.count(key) > 1]:
        raise UsageError(f"{path} has more than one column named {min(twice)}.", "Keep one of them.")
    remedy = f"Put a prompt that holds {header.delimiter!r} in double quotes, and double the quotes inside it."
    for record in csv_records(chunks, path, remedy, header, rules):
        record.value = {key: cell.rstrip(" ") for key, cell in record.value.items()}
        if "".join(record.value.values()) != "```":  # the end of a table that was pasted from a chat
            yield record
