from xml.etree import ElementTree

from matplotlib import image

from harness.analysis.report import sections
from harness.analysis.report.charts.model import PHASE_COLOURS
from harness.analysis.report.formats import plots
from harness.ranges import _COLOURS
from tests.analysis.report.names import AWKWARD


def texts(path):
    return [element.text for element in ElementTree.parse(path).iter("{http://www.w3.org/2000/svg}text")]


def test_every_chart_is_saved_with_its_caveats_and_names_stay_text(awkward, tmp_path):
    paths = {path.stem: path for path in plots.save(*awkward, tmp_path / "new", "svg")}
    assert {"phase_time", "phase_energy", "ttft", "throughput", "roofline", "timeline_1"} <= paths.keys()
    assert len(paths) == len(sections.all_charts(*awkward))
    assert all(any("Random weights" in text for text in texts(path)) for path in paths.values())
    assert {AWKWARD, "_hidden"} <= set(texts(paths["ttft"]))
    assert PHASE_COLOURS["prefill"].lower() in paths["phase_time"].read_text(encoding="utf-8")


def test_png_and_only_charts_that_have_data(bare, tmp_path):
    paths = plots.save(*bare, tmp_path, "png")
    assert "phase_kernel_time" in [path.stem for path in paths]
    assert not {"phase_energy", "ttft", "roofline"} & {path.stem for path in paths}
    assert all(image.imread(path).shape[1] > 1000 for path in paths)


def test_phases_have_the_colours_of_their_ranges():
    assert all(PHASE_COLOURS[phase] == f"#{colour:06X}" for phase, colour in _COLOURS.items())
