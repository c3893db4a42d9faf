"""Reads a record of real traffic: when each request came, how long it was, and which prefix it shared."""

import functools
import hashlib
import itertools
import math
import re
from array import array
from bisect import bisect_left
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

from harness.analysis.base.errors import UsageError
from harness.analysis.base.recordfile import (
    CsvRules,
    FileRecord,
    JsonRules,
    csv_records,
    find_header,
    json_records,
    looks_like_json,
)
from harness.analysis.base.textfile import text_chunks, unpacked_bytes
from harness.analysis.runfolder.files import LOAD_REQUESTS, WATCHED_METRICS
from harness.analysis.traffic.arrivals import MOST_REQUESTS, Traffic
from harness.analysis.traffic.conversations import Opening
from harness.analysis.traffic.lengths import Shape
from harness.analysis.traffic.replay_cells import BadCell, CellReader, is_blank, read_blocks
from harness.analysis.traffic.replay_run import SentRequest, sent_again, sent_request
from harness.analysis.traffic.replay_sessions import (
    SESSION_KEYS,
    Link,
    LinkedRequest,
    in_conversations,
    is_of_totals,
    names_in,
    past_failures,
)
from harness.analysis.traffic.replay_time import arrival_column, has_several_times, spelled, time_columns
from harness.analysis.traffic.replay_unit import UNITS_S, Origin, TimeClues, TimeUnit, settled_unit, split_unit
from harness.analysis.traffic.replay_watch import watched_requests

_WHOLE_BYTES = 2**28  # of a larger file only the start is read
_SAMPLE_ROWS = 10_000  # that show how the file writes its numbers, and that a large one has gone past the load's end
_LONGEST_S = 366 * 86_400
_REMEDY = "Correct or remove that line."
_GIVE_A_FORMAT = (
    "Give JSON lines or CSV with a timestamp and prompt_tokens and completion_tokens (or Mooncake's, Azure's or "
    "BurstGPT's names for them), or a run's folder. Conversations with text go to --prompt-file."
)


class _Format(NamedTuple):
    """Column names, in lower case and with only their letters."""

    prompt: str
    output: str
    origin: Origin = "other"


_OURS = _Format("askedprompttokens", "askedoutputtokens")
_FORMATS = (
    _OURS,
    _Format("inputlength", "outputlength", "mooncake"),
    _Format("contexttokens", "generatedtokens"),  # Azure
    _Format("requesttokens", "responsetokens", "burstgpt"),
    _Format("prompttokens", "completiontokens"),  # OpenAI's usage
    _Format("prompttokens", "outputtokens"),
    _Format("inputtokens", "outputtokens"),
)
_CACHE_KEYS = ("cachereadinputtokens", "cachecreationinputtokens")  # Anthropic's `input_tokens` leaves these out


class _Columns(NamedTuple):
    time: str
    lengths: _Format


@dataclass(frozen=True)
class Replay:
    traffic: Traffic
    time_unit: TimeUnit | None  # in which the file's times were read; None for dates, and if they are all equal
    digest: str  # of its requests, whatever the speed and however the file spells them
    time_column: str | None = None  # that was used, if the file has several
    lengths_are_new: bool | None = None  # a later turn's is only its new text. None where that does not arise
    is_drawn: bool = False  # from a watch's metrics, which have only counts and histograms


class _Arrival(NamedTuple):
    time_s: float  # on the file's own clock
    shape: Shape
    link: Link | None = None
    sent: SentRequest | None = None  # of a run that recorded what its prompts shared


class _Rows(NamedTuple):
    records: Iterator[FileRecord]  # each one's value is a dict, with keys as `_key` makes them
    delimiter: str | None  # None for JSON


def read_replay(
    path: Path,
    speed: float,
    duration_s: float | None = None,
    requests: int | None = None,
    time_unit: TimeUnit | None = None,
) -> Replay:
    """In order of time, from the first. A request with no prompt or no answer had failed, and is left out."""
    start = _Start((duration_s or math.inf) * speed, requests)
    if (path / WATCHED_METRICS).is_file():
        watched = watched_requests(path)
        arrivals = start.of((_Arrival(*opening) for opening in watched.openings), path, may_stop=True)
        return replace(_at_speed(arrivals, speed, path), is_drawn=watched.is_drawn)
    if path.is_dir():
        path /= LOAD_REQUESTS
    rows = _rows(path)
    is_large = unpacked_bytes(path) > _WHOLE_BYTES
    if is_large and not (duration_s or requests):
        raise _too_large(path, f"is over {_WHOLE_BYTES // 2**20} MiB")
    sample = list(itertools.islice(rows.records, _SAMPLE_ROWS))
    reader = _RowReader(path, sample, rows.delimiter, time_unit)
    arrivals = start.of(reader.arrivals(itertools.chain(sample, rows.records)), path, may_stop=is_large)
    if not arrivals:
        raise _no_request(path)
    openings, lengths_are_new = _openings(arrivals, reader)
    replay = _at_speed(openings, speed, path)
    return replace(replay, time_unit=reader.time_unit, time_column=reader.time_column, lengths_are_new=lengths_are_new)


def _at_speed(openings: Sequence[Opening | _Arrival], speed: float, path: Path) -> Replay:
    own_times_s = array("d", (opening.time_s - openings[0].time_s for opening in openings))
    times_s, shapes = array("d", (time_s / speed for time_s in own_times_s)), [opening.shape for opening in openings]
    if times_s[-1] > _LONGEST_S:
        raise UsageError(f"The replay of {path} would take over a year.", "Check its times, or give --duration.")
    traffic = Traffic(
        range(len(shapes)), [shape.slowed(1 / speed) for shape in shapes], times_s, duration_s=times_s[-1]
    )
    return Replay(traffic, None, _digest(own_times_s, shapes))


def _openings(arrivals: list[_Arrival], reader: "_RowReader") -> tuple[Sequence[Opening | _Arrival], bool | None]:
    if any(arrival.link for arrival in arrivals):
        requests = (LinkedRequest(one.time_s, one.shape, past_failures(one.link, reader.failed)) for one in arrivals)
        return in_conversations(requests, may_be_new=reader.is_aiperfs)
    sent = [arrival.sent for arrival in arrivals if arrival.sent]
    if len(sent) == len(arrivals) and any(one.reusable_tokens or one.conversation is not None for one in sent):
        return sent_again(sent), None
    return arrivals, None


def _no_request(path: Path) -> UsageError:
    return UsageError(f"The replay file {path} has no request.", _GIVE_A_FORMAT)


def _too_large(path: Path, how: str) -> UsageError:
    return UsageError(f"The replay file {path} {how}.", "Replay its start, with --duration or --requests.")


def _digest(times_s: Iterable[float], shapes: Iterable[Shape]) -> str:
    digest = hashlib.sha256()
    for time_s, shape in zip(times_s, shapes, strict=True):
        digest.update(f"{time_s:.5f} {shape.prompt_tokens} {shape.output_tokens} {shape.blocks}".encode())
        if shape.block_ends or shape.later:
            later = [(turn.shape[:4], f"{turn.think_s:.5f} {turn.due_s:.5f}", turn.has_history) for turn in shape.later]
            digest.update(f"{shape.block_ends} {later}".encode())
    return digest.hexdigest()[:16]


@dataclass(frozen=True)
class _Start:
    """The part of a file that a load takes."""

    span_s: float
    requests: int | None

    def of(self, arrivals: Iterable[_Arrival], path: Path, *, may_stop: bool) -> list[_Arrival]:
        """A file may be in any order, so its earliest requests are kept, and the rest dropped as they come."""
        kept: list[_Arrival] = []
        too_late_s, late_in_a_row, trim_at = math.inf, 0, _SAMPLE_ROWS
        for arrival in arrivals:
            if arrival.time_s < too_late_s:
                kept.append(arrival)
                late_in_a_row = 0
            else:
                late_in_a_row += 1
            if may_stop and late_in_a_row > _SAMPLE_ROWS:
                break
            if len(kept) > trim_at:
                too_late_s = min(too_late_s, self._trim(kept))
                if len(kept) > MOST_REQUESTS:
                    raise _too_large(path, f"has over {MOST_REQUESTS:,} requests")
                trim_at = min(4 * len(kept), MOST_REQUESTS) + _SAMPLE_ROWS
        self._trim(kept)
        return kept

    def _trim(self, arrivals: list[_Arrival]) -> float:
        """Sorts them, and drops those past the end. Returns the time of the first that it dropped."""
        arrivals.sort(key=attrgetter("time_s"))
        count = bisect_left(arrivals, self.span_s, key=lambda arrival: arrival.time_s - arrivals[0].time_s)
        count = min(count, self.requests or count)
        dropped_s = arrivals[count].time_s if count < len(arrivals) else math.inf
        del arrivals[count:]
        return dropped_s


class _RowReader:
    """Reads one file's rows. The first of them show its columns, how it writes numbers, and its unit of time."""

    def __init__(
        self, path: Path, sample: Sequence[FileRecord], delimiter: str | None, time_unit: TimeUnit | None
    ) -> None:
        if not sample:
            raise _no_request(path)
        first_row = sample[0].value
        time_key = arrival_column([record.value for record in sample], delimiter, path)
        self._path, self._columns = path, _Columns(time_key or "timestamp", _lengths_format(first_row))
        self.time_column = spelled(time_key) if time_key and has_several_times(first_row) else None
        time, (prompt, output, _) = self._columns
        self._needed = {time: "time", prompt: "prompt length", output: "output length"}
        for record in sample:
            self._check_keys(record)
        self.is_aiperfs = self._columns.lengths.origin == "mooncake" and "parentchatid" not in first_row
        keys = {key for record in sample for key in record.value}
        self._has_links = not keys.isdisjoint((*SESSION_KEYS, "parentchatid"))
        self._delay_key = min((key for key in keys if split_unit(key)[0] == "delay"), default=None)
        self._times_s: dict[str, float] = {}  # of each session's latest row
        self.failed: dict[str, str] = {}  # the row that each failed one follows
        self._rows, self._sums = 0, (0, 0)  # of the linked rows so far, and their two lengths
        timed = [record for record in sample if self._has_time(record.value)]
        self._has_times = bool(timed)
        times = [record.value[time] for record in timed]
        lengths = [record.value[key] for record in sample for key in (prompt, output)]
        self._cells = CellReader(times, lengths, delimiter)
        self.time_unit = self._unit(timed, time_unit, may_have_more=len(sample) == _SAMPLE_ROWS)

    def arrivals(self, records: Iterable[FileRecord]) -> Iterator[_Arrival]:
        """In the file's order."""
        unit_s = UNITS_S[self.time_unit or "s"]
        for record in records:
            self._check_keys(record)
            try:
                if arrival := self._arrival(record.value, unit_s):
                    yield arrival
            except BadCell as error:
                raise self._at(record, error) from error

    def _unit(self, sample: Sequence[FileRecord], given: TimeUnit | None, *, may_have_more: bool) -> TimeUnit | None:
        numbers = []
        for record in sample:
            try:
                numbers.append(self._cells.number(record.value[self._columns.time]))
            except BadCell as error:
                raise self._at(record, error) from error
        times = sorted(filter(math.isfinite, numbers))
        if not times:
            return None
        first_row = sample[0].value
        clues = TimeClues(
            times,
            named=split_unit(self._columns.time)[1],
            origin=self._origin(first_row),
            has_blocks="hashids" in first_row,
            has_points=any("." in str(record.value[self._columns.time]) for record in sample),
            may_have_more=may_have_more,
        )
        return given or settled_unit(clues, self._path)

    def _origin(self, row: Mapping[str, Any]) -> Origin:
        if "parentchatid" in row:
            return "bailian"
        return "aiperf" if self.is_aiperfs and self._delay_key == "delay" else self._columns.lengths.origin

    def _has_time(self, row: Mapping[str, Any]) -> bool:
        """Or needs one. A row of a session does not."""
        return not (self._has_links and is_blank(row.get(self._columns.time)) and names_in(row))

    def _arrival(self, row: Mapping[str, Any], unit_s: float) -> _Arrival | None:
        cells, (time, lengths) = self._cells, self._columns
        prompt = row[lengths.prompt]
        if lengths is _OURS:
            if row.get("stage", "timed") != "timed":
                return None
            if not prompt:  # a file's prompt had no length asked of it
                prompt = row.get("prompttokens") or 0
        link = self._link(row) if self._has_links else None
        time_s = self._time_before_s(link) if link and not link.has_time else cells.seconds(row[time], unit_s)
        prompt_tokens, output_tokens = cells.tokens(prompt, "prompt"), cells.tokens(row[lengths.output], "output")
        if lengths.prompt == "inputtokens":
            cached = sum(cells.tokens(row[key], "cached") for key in _CACHE_KEYS if row.get(key))
            prompt_tokens = cells.tokens(prompt_tokens + cached, "prompt") if cached else prompt_tokens
        if link:
            self._check_is_request(link, prompt_tokens, output_tokens)
            self._times_s[link.name] = time_s
        if not prompt_tokens or not output_tokens:
            if link and link.name != link.follows:
                self.failed[link.name] = link.follows
            return None
        shape = Shape(prompt_tokens, output_tokens, read_blocks(row.get("hashids")))
        is_recorded = lengths is _OURS and not is_blank(row.get("reusabletokens"))
        return _Arrival(time_s, shape, link, sent_request(row, cells, time_s, shape) if is_recorded else None)

    def _check_is_request(self, link: Link, prompt_tokens: int, output_tokens: int) -> None:
        is_sum = self._rows > 1 and (prompt_tokens, output_tokens) == self._sums
        if link.name not in self._times_s and is_of_totals(link.name, is_sum=is_sum):
            raise BadCell("it looks like a row of totals", "Remove that line, or rename its session.")
        self._rows, self._sums = self._rows + 1, (self._sums[0] + prompt_tokens, self._sums[1] + output_tokens)

    def _time_before_s(self, link: Link) -> float:
        """A turn with no time stays with the one before it. In a file with none, all conversations begin at once."""
        if self._has_times and link.follows not in self._times_s:
            raise BadCell("it begins a conversation, and has no time")
        return self._times_s.get(link.follows, 0.0)

    def _link(self, row: Mapping[str, Any]) -> Link | None:
        if not (names := names_in(row)):
            return None
        key = self._delay_key or "delay"
        delay_s = self._cells.delay_s(row.get(key), UNITS_S[split_unit(key)[1] or "ms"])
        return Link(*names, delay_s, self._has_time(row))

    def _check_keys(self, record: FileRecord) -> None:
        if self._needed.keys() <= record.value.keys():
            return
        lacking = [what for key, what in self._needed.items() if key not in record.value]
        if lacking != ["time"] or not names_in(record.value):
            raise self._at(record, BadCell(f"it has no {' and no '.join(lacking)}", _GIVE_A_FORMAT))

    def _at(self, record: FileRecord, error: BadCell) -> UsageError:
        return UsageError(f"{self._path}, {record.place}: {error.cause}.", error.remedy or _REMEDY)


def _lengths_format(keys: Collection[str]) -> _Format:
    """The one that these keys come nearest to. Its names may not be among them."""
    return max(_FORMATS, key=lambda lengths: (lengths.prompt in keys) + (lengths.output in keys))


def _is_header(keys: list[str]) -> bool:
    lengths = _lengths_format(keys)
    return (
        lengths.prompt in keys and lengths.output in keys and bool(time_columns(keys) or set(keys) & set(SESSION_KEYS))
    )


def _rows(path: Path) -> _Rows:
    rest = text_chunks(path, "replay file")
    start = next(rest, "")
    chunks = itertools.chain([start], rest)
    if looks_like_json(start):
        return _Rows(_json_rows(json_records(chunks, path, _REMEDY, JsonRules(may_end_open=True))), None)
    rules = CsvRules(",;\t|", _key, _is_header, holds_prose=False)
    header = find_header(start, rules)
    if not header:
        raise UsageError(f"The replay file {path} has no header that names a time and two lengths.", _GIVE_A_FORMAT)
    return _Rows(csv_records(chunks, path, _REMEDY, header, rules), header.delimiter)


def _json_rows(records: Iterable[FileRecord]) -> Iterator[FileRecord]:
    for record in records:
        if isinstance(record.value, list):  # `jq --slurp` makes an array of several files' arrays
            yield from _json_rows(record.entries(record.value))
            continue
        fields = record.value if isinstance(record.value, dict) else {}
        if isinstance(usage := fields.get("usage"), dict):  # a log of OpenAI's answers
            fields = usage | fields
        for row in _turns(_keyed(fields), record.place):
            yield FileRecord(row, record.line, record.entry)


def _keyed(fields: object) -> dict[str, Any]:
    return {_key(name): value for name, value in fields.items()} if isinstance(fields, dict) else {}


def _turns(row: dict[str, Any], place: str) -> list[dict[str, Any]]:
    """The row itself, unless its lengths are in `turns`. Then its other keys are the first turn's."""
    turns = row.get("turns")
    if not (turns and isinstance(turns, list)) or _lengths_format(row).prompt in row:
        return [row]
    session = {"sessionid": names[0] if (names := names_in(row)) else place}
    first, *later = (_keyed(turn) | session for turn in turns)
    return [row | first, *later]


@functools.lru_cache(maxsize=256)
def _key(name: str) -> str:
    """Its letters. A time's unit stays apart, as in `timestamp ms`."""
    stem, unit = split_unit(name)
    letters = re.sub("[^a-z]", "", stem.lower())
    return f"{letters} {unit}" if unit else letters
