"""What the page draws on a time axis."""

from typing import TypedDict

from harness.analysis.runfolder.records import Phase


class Band(TypedDict):
    """A stretch of the timeline. Neighbouring steps of one phase are joined when there are too many to draw."""

    phase: Phase
    cell: str
    start_s: float
    end_s: float
    steps: int


class Track(TypedDict):
    """A sensor's readings for one GPU, thinned so that peaks survive."""

    quantity: str  # power_w, gpu_clock_mhz, mem_clock_mhz or memory_used_bytes
    gpu: str
    time_s: list[float]
    values: list[float | None]


class Timeline(TypedDict):
    """Phases and sensors on one axis, of bounded size. It is drawn in the page and is no part of the JSON."""

    title: str  # the pass that it shows
    bands: list[Band]
    tracks: list[Track]
