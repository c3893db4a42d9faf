"""The server to watch: its page of metrics, and what else it says of itself."""

import contextlib
import json
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import httpx
import psutil

from harness.analysis.base.errors import HarnessError, UsageError
from harness.analysis.base.text import listed, printable, shortened
from harness.analysis.runfolder.load import ServerInfo
from harness.analysis.runfolder.vllm_command import ServerCommand
from harness.analysis.runfolder.watch_record import WatchRecord
from harness.config.locality import runs_here, server_processes
from harness.load.address import KEY_VARIABLE, ServerAddress
from harness.load.handshake import quoted
from harness.load.metrics import cache_facts, get_page, get_text, plain_client, try_reading
from harness.load.metrics_page import MetricsPage
from harness.load.metrics_spans import PageReading

_TIMEOUT_S = 5  # llama.cpp answers only between two steps
_MOST_NAMED = 5


class _Software(NamedTuple):
    engine: str
    turn_on: str
    options: Callable[["WatchedServer", MetricsPage], Mapping[str, Any]]
    # Of those options. No other is kept, since a key may be among them.
    slots: str
    others: tuple[str, ...] = ()


class WatchedServer:
    """Making one takes the first reading, or says why there is none."""

    def __init__(self, address: ServerAddress, model: str | None) -> None:
        self.address, self._model = address, model
        self.is_local = runs_here(address.host, address.port)
        self.pids = server_processes(address.host, address.port)
        self._client, self._url = plain_client(address, _TIMEOUT_S), f"{address.root}/metrics"
        self._client.headers["Connection"] = "close"  # on one connection, a balancer would pass for one of its servers
        try:
            self._page = self._first_page()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._client.close()

    def read(self) -> PageReading | None:
        return try_reading(self._client, self._url, self._model)

    def first_reading(self) -> PageReading:
        """A fresh one, since finding the server's GPUs takes a while."""
        return PageReading(self._first_page())

    def info(self) -> ServerInfo:
        names = _models(self._page) or [str(self._card().get("id", "unknown"))]
        return ServerInfo(
            url=self.address.root,
            model=quoted(listed([self._model] if self._model else names, _MOST_NAMED)),
            local=self.is_local,
            software=self._page.software,
            max_context_tokens=None,
            ready_s=None,
            prompts="watched",
            fixed_output=False,
        )

    def record(self) -> WatchRecord:
        software = _SOFTWARE[self._page.software or ""]
        told = software.options(self, self._page)
        options = {name: value for name in (software.slots, *software.others) if (value := _setting(told.get(name)))}
        slots = options.get(software.slots)
        return WatchRecord(
            engine=software.engine,
            options=options,
            slots=slots if isinstance(slots, int) else None,
            cache=cache_facts(self._page),
        )

    def get_json(self, url: str) -> dict[str, Any]:
        """Empty where the server does not tell."""
        with contextlib.suppress(httpx.HTTPError, ValueError, RecursionError):
            if isinstance(found := json.loads(get_text(self._client, url)[0]), dict):
                return found
        return {}

    def _card(self) -> dict[str, Any]:
        return _first_table(self.get_json(f"{self.address.api}/models").get("data"))

    def _first_page(self) -> MetricsPage:
        try:
            page = get_page(self._client, self._url)
        except httpx.HTTPStatusError as error:
            # A page that is mounted as a folder points there.
            onward = error.response.next_request
            if onward and str(onward.url) == f"{self.address.root}/metrics/" != self._url:
                self._url += "/"
                return self._first_page()
            raise self._refusal(error.response) from error
        except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
            cause = shortened(printable(str(error) or type(error).__name__), 200).rstrip(".")
            raise HarnessError(f"Cannot read {self._url}: {cause}.", "Check the URL, and that it is up.") from error
        if not page.engines:
            raise self._no_metrics("has no figures of vLLM, SGLang or llama.cpp")
        if not self._model or not _models(page):
            return page
        if self._model not in _models(page):
            names = quoted(listed(_models(page), _MOST_NAMED))
            raise UsageError(f"The server's metrics have no model {self._model!r}.", f"Choose from: {names}.")
        page.engines = {key: figures for key, figures in page.engines.items() if key.model in ("", self._model)}
        return page

    def _refusal(self, response: httpx.Response) -> HarnessError:
        status = f"answered HTTP {response.status_code}"
        if response.status_code in (401, 403):
            return HarnessError(f"{self._url} {status}.", f"Put the server's key in {KEY_VARIABLE}.")
        if response.is_redirect:
            return HarnessError(f"{self._url} redirects, which is not followed.", "Give the server's own address.")
        if response.status_code in (404, 405, 501):
            return self._no_metrics(status)
        return HarnessError(f"{self._url} {status}.", "If the server is still starting, try again when it is up.")

    def _no_metrics(self, cause: str) -> HarnessError:
        own = _SOFTWARE.get(str(self._card().get("owned_by")).partition("-")[0])
        ways = [own] if own else _SOFTWARE.values()
        remedy = f"To turn them on, start {'; or '.join(software.turn_on for software in ways)}."
        return HarnessError(f"The server gives no metrics: {self._url} {cause}.", remedy)


def _models(page: MetricsPage) -> list[str]:
    return sorted({key.model for key in page.engines if key.model})


def _first_table(entries: object) -> dict[str, Any]:
    return entries[0] if isinstance(entries, list) and entries and isinstance(entries[0], dict) else {}


def _setting(value: object) -> float | str | None:
    """A positive number, or the word that leaves a choice to the engine."""
    with contextlib.suppress(ValueError):
        if 0 < (number := float(str(value))) < 2**53 and math.isfinite(number):
            return int(number) if number.is_integer() else number
    return "auto" if value == "auto" else None


def _command_lines(pids: Iterable[int]) -> Iterable[list[str]]:
    for pid in pids:
        with contextlib.suppress(psutil.Error):
            yield psutil.Process(pid).cmdline()


def _vllm_options(server: WatchedServer, page: MetricsPage) -> Mapping[str, Any]:
    """Its page has only the cache's settings. On this machine its command line may have the scheduler's."""
    given: dict[str, Any] = {}
    for words in _command_lines(server.pids):
        given |= ServerCommand(words).settings
    return {**given, **page.cache_settings}


def _sglang_options(server: WatchedServer, _: MetricsPage) -> Mapping[str, Any]:
    info = server.get_json(f"{server.address.root}/server_info")
    return {**info, **_first_table(info.get("internal_states"))}


def _llama_options(server: WatchedServer, _: MetricsPage) -> Mapping[str, Any]:
    return server.get_json(f"{server.address.root}/props")


# By the prefix of a page's names, which is also the owner in the list of models.
_SOFTWARE = {
    "vllm": _Software(
        "vllm",
        "vLLM without --disable-log-stats",
        _vllm_options,
        "max_num_seqs",
        (
            *("max_num_batched_tokens", "gpu_memory_utilization", "num_gpu_blocks_override"),
            *("kv_cache_memory_bytes", "cache_dtype"),
        ),
    ),
    "sglang": _Software(
        "sglang",
        "SGLang with --enable-metrics",
        _sglang_options,
        "effective_max_running_requests_per_dp",
        (
            "max_running_requests",
            "chunked_prefill_size",
            "max_prefill_tokens",
            "mem_fraction_static",
            "max_total_tokens",
        ),
    ),
    "llamacpp": _Software("llama.cpp", "llama-server with --metrics", _llama_options, "total_slots"),
}
