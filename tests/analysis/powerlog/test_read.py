"""Most logs here are one ramp: 100 W rising by 10 W a second, so 10 s of it hold 1,500 J."""

import gzip
import random
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest

from harness.analysis.base.errors import HarnessError
from harness.analysis.powerlog import read_power_log
from harness.analysis.powerlog.foreign import textlines
from harness.analysis.powerlog.totals import log_totals
from tests.conftest import RECORDED, public

START = datetime(2025, 7, 19, 23, 59, 55, tzinfo=UTC)
UNIX = int(START.timestamp())


def ramp(header, row, seconds=10, rate=1):
    """`row` is a format over s (seconds), w (watts), j (joules so far), u (Unix time) and t (a datetime)."""
    lines = [header]
    for step in range(seconds * rate + 1):
        s = step / rate
        t, w = START + timedelta(seconds=s), 100 + 10 * s
        values = {"s": s, "w": w, "j": 100 * s + 5 * s * s, "u": UNIX + s, "t": t, "n": step}
        lines.append(row(**values) if callable(row) else row.format(**values))
    return "\n".join(lines) + "\n"


def joules(log):
    return log_totals(log)["energy_j"]


def codes(log):
    return [notice["code"] for notice in log.warnings]


SMI = ramp("timestamp, index, power.limit [W], power.draw [W]", "{t:%Y/%m/%d %H:%M:%S}.000, 0, 700.00 W, {w:.2f} W")
DMON = ramp(
    "#Date       Time        gpu    pwr  gtemp\n#YYYYMMDD   HH:MM:SS    Idx      W      C",
    " {t:%Y%m%d}   {t:%H:%M:%S}      0    {w:.0f}     -",
)
DCGM = ramp(
    "#Entity   POWER    TOTEC\nID        W        mJ",
    lambda w, j, **_: f"GPU 0     {w:.3f}  {26944097032 + j * 1000:.0f}",
)
PLAIN = ramp("timestamp,power_w", "{u},{w}")
OURS = ramp(
    "timestamp,time_offset,power_w,time_interval,energy_j,gpu,source",
    lambda u, s, w, **_: f"{u},{s},{w},{min(s, 1)},{w * min(s, 1)},0,buffered",
)


@pytest.mark.parametrize(
    ("name", "energy_j", "source", "clock"),
    [
        ("qwen2_eager_power_log.csv", 1031.964, "average", "unix"),
        ("energy_polled.csv", 14149.136, "instant", "unix"),
        ("energy_buffered.csv", 14375.144, "average", "unix"),
        ("smi_nounits_a100.csv", 55893.48, "average", "local"),
        ("dcgmi_dmon_h100.txt", 1429.734, "average", "none"),
        ("zeus_monitor_sample.csv", 31.004, "average", "local"),
    ],
)
def test_recorded_logs(name, energy_j, source, clock):
    log = read_power_log(RECORDED / name if (RECORDED / name).exists() else public(name))
    assert (joules(log), log.gpus[0].source, log.clock) == (pytest.approx(energy_j, abs=1e-3), source, clock)


SAME = {
    "smi": SMI,
    "smi repeated headers": SMI + SMI.splitlines()[0] + "\n",
    "smi absent reading": SMI.replace("150.00 W", "[N/A]"),
    "smi decimal commas": SMI.replace(".00 W", ",00 W"),
    "smi instant absent": ramp("timestamp, power.draw.instant, power.draw.average", "{u}, [N/A], {w}"),
    "smi without hours": ramp("timestamp,power.draw", "{t:%M:%S}.0,{w}"),
    "dmon": DMON,
    "dmon time only": ramp("#Time   gpu  pwr\n#HH:MM:SS Idx W", " {t:%H:%M:%S}  0  {w:.0f}"),
    "dmon hash apart": ramp("# Date  Time  gpu  pwr\n# YYYYMMDD HH:MM:SS Idx W", " {t:%Y%m%d %H:%M:%S}  0  {w:.0f}"),
    "dmon in cells": "\n".join(",".join(line.split()) for line in DMON.splitlines()),
    "dmon as one cell": "".join(f'"{line}"\n' for line in DMON.splitlines()),
    "dmon padded": DMON.replace("\n", ",,\n"),
    "dcgm": DCGM,
    "dcgm in cells": "\n".join(";".join(line.split()) for line in DCGM.replace(".", ",").splitlines()),
    "ms": ramp("Time (ms),GPU Power (W)", lambda s, w, **_: f"{s * 1000},{w}"),
    "unix us": ramp("t,watts", lambda u, w, **_: f"{u * 1e6:.0f},{w}"),
    "unix ns": ramp("ts\tpowerMw", lambda u, w, **_: f"{u * 1e9:.0f}\t{w * 1000}"),
    "µs and kW": ramp("elapsed_µs;power_kW", lambda s, w, **_: f"{s * 1e6:.0f};{w / 1000}"),
    "exponents": ramp("timestamp,power_w", "{u:.12E},{w:.3E}"),
    "iso": ramp("datetime,Power", "{t:%Y-%m-%dT%H:%M:%S}Z,{w}"),
    "twelve hours": ramp("Time,Power", '"{t:%b %d, %Y %I:%M:%S %p}",{w}'),
    "date apart": ramp("Date;Time;Leistung", "{t:%d.%m.%Y};{t:%H:%M:%S};{w:.0f},0"),
    "serial dates": ramp("timestamp,power_w", lambda u, w, **_: f"{u / 86400 + 25569:.11f},{w}"),
    "blanks": ramp("time power", "{t:%Y-%m-%d %H:%M:%S} {w} W"),
    "chinese": ramp("时间,功率(W)", "{u},{w}"),
    "units row": ramp("time,power\nms,mW", lambda s, w, **_: f"{s * 1000},{w * 1000}"),
    "thousands": ramp(
        "time_ms;power_mw", lambda s, w, **_: f"{s * 1000:,.0f};{w * 1000:,.1f}".translate({44: 46, 46: 44})
    ),
    "unknown time name": ramp("when,draw", "{t:%Y-%m-%d %H:%M:%S},{w}"),
    "a duration named time": ramp("time_ms,timestamp,power_w", "{n},{u},{w}"),
    "title rows": "Power log,\nExported,2025-07-19\n,\n" + PLAIN + ",\n",
    "row numbers": ramp("index,time_s,power_w", "{n},{s},{w}"),
    "decoys": ramp("time_s,cpu_power_w,max_power_w,power_cap,power_w,energy_j", "{s},35,900,700,{w},{w}"),
    "newest first": "timestamp,power_w\n" + "".join(PLAIN.splitlines(True)[:0:-1]),
    "pasted twice": PLAIN + PLAIN,
    "utf-16": SMI.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 unmarked": SMI.encode("utf-16-le"),
    "Windows code page": ramp("elapsed_µs;power_w;°C", lambda s, w, **_: f"{s * 1e6:.0f};{w};35").encode("cp1252"),
    "power was lost": ramp("elapsed_µs,power_w", lambda s, w, **_: f"{s * 1e6:.0f},{w}").encode().ljust(4096, b"\0"),
    "colours": ramp("time_s,note,power_w", "{s},\x1b[32mok\x1b[0m,{w}"),
    "capitals": ramp("GPUID,TIMESTAMPUS,POWER", "0,{u:.0f}000000,{w}"),
    "byte-order mark": PLAIN.encode("utf-8-sig"),
    "no last line end": PLAIN.rstrip(),
    "trimmed rows": ramp("time_s,power_w,note", "{s},{w}").replace("150.0", '150.0,"a,\nb"'),
}


@pytest.mark.parametrize("name", SAME)
def test_every_spelling_gives_the_same_joules(read, name):
    log = read(SAME[name])
    assert joules(log) == pytest.approx(1500, rel=1e-5)
    assert set(codes(log)) <= {"power_no_times"}


@pytest.mark.parametrize(
    "cut", ["2025/07/2", "2025/07/20 00:00:06.000, 0, 7", "2025/07/20 00:00:06.000, 0, 700.00 W, 21"]
)
def test_a_cut_off_last_line_is_skipped(read, cut):
    log = read(SMI + cut)
    assert (joules(log), codes(log)) == (1500, ["power_lines_skipped"])


def test_a_whole_number_cut_short_is_skipped_but_a_fall_is_not(read):
    whole = ramp("time_s,power_w", "{s},{w:.0f}")
    assert (joules(read(whole + "11,2")), joules(read(whole + "11,80"))) == (1500, 1640)


def test_damage_in_the_middle_is_skipped_with_its_line(read):
    for old, new in (("150.0", "4294967295"), ("150.0", "15O"), (f"{UNIX + 5}", "1152969600")):
        log = read(PLAIN.replace(old, new))
        assert joules(log) == 1500
        assert "line 7" in log.warnings[0]["message"]


def test_instant_is_preferred_to_averaged(read):
    log = read(ramp("timestamp, power.draw.average [W], power.draw [W], power.draw.instant [W]", "{u}, 50, 60, {w}"))
    assert (joules(log), log.gpus[0].source) == (1500, "instant")


@pytest.mark.parametrize(
    "text",
    [
        ramp("timestamp, index, power.draw", "{u}, 0, {w}\n{u}, 1, 50"),
        ramp("timestamp, uuid, power.draw", "{u}, GPU-a, {w}\n{u}, GPU-b, 50"),
        ramp("timestamp, power.draw", lambda u, w, **_: f"{u}, {w}\n{u + 0.002}, 50"),
        ramp("timestamp, power.draw", "{u}, {w}\n{u}, 50"),
        ramp("time_s,gpu0_power_w,gpu1_power_w,total_power_w", "{s},{w},50,999"),
    ],
)
def test_several_gpus_are_kept_apart(read, text):
    totals = log_totals(read(text))
    assert {gpu["gpu"]: gpu["energy_j"] for gpu in totals["gpus"]} == pytest.approx({"0": 1500, "1": 500})
    assert (totals["energy_j"], totals["peak_w"]) == pytest.approx((2000, 250))


def test_a_gpu_without_readings_is_unknown_not_zero(read):
    log = read(ramp("timestamp, index, power.draw", "{u}, 0, {w}\n{u}, 1, [Not Supported]"))
    assert [gpu["energy_j"] for gpu in log_totals(log)["gpus"]] == [1500, None]
    assert codes(log) == ["no_power_reading"]


def test_without_times_energy_is_unknown_until_the_interval_is_given(read):
    text = ramp("# gpu   pwr\n# Idx     W", "    0   {w:.0f}")
    assert (joules(read(text)), log_totals(read(text))["mean_w"]) == (None, 150)
    assert joules(read(text, interval_s=1)) == 1500


@pytest.mark.parametrize(
    ("text", "cause", "option"),
    [
        (ramp("time,power", "{t:%H:%M:%S},{w:.0f},3"), "decimal comma", None),
        (ramp("time,power_w", lambda s, w, **_: f"{s * 1000:.0f},{w}"), "--time-unit", {"time_unit": "ms"}),
        (ramp("time_s,power", lambda s, w, **_: f"{s},{w / 1000}"), "--power-unit", {"power_unit": "kW"}),
        (ramp("time_s,power_w", lambda s, w, **_: f"{s},{w * 1000}"), "--power-unit", {"power_unit": "mW"}),
        (ramp("time_s,power_w", '{s:.0f},"{w:.0f},000"'), "--decimal-mark", {"decimal_mark": ","}),
        (ramp("time_s,power_a,power_b", "{s},{w},50"), "--power-column", {"power_column": "power_a"}),
        (ramp("when,board", "{u},{w}"), "--power-column", {"power_column": "board", "time_column": "when"}),
        (ramp("timestamp,power_w", "{u:.5E},{w}"), "rounded", {"interval_s": 1}),
        (ramp("timestamp,power_w", "{t:%m/%d/%Y %H:%M},{w}"), "rounded", {"interval_s": 1}),
        (ramp("elapsed,power_w", "{t:%M:%S},{w}"), "minutes and seconds", {"time_unit": "s"}),
        (ramp("timestamp,power.limit [W]", "{u},700 W"), "limit is not a draw", None),
        (ramp("time_s,power_w", "{s},{w}") * 2 + "0,7\n1,8\n", "starts again", None),
        (ramp("time_s,power_w", "{s},{w}\n{s},50"), "column named gpu", None),
        (PLAIN + "power_w,timestamp\n100,1752969700\n", "columns change", None),
        (ramp("timestamp,power_w", "{u},0"), "no power reading", None),
        ("timestamp,power_w\n", "no rows", None),
        pytest.param("time,power\n" + f"1:11{' ' * 60000}x,100\n" * 9, "not a time", None, id="blanks"),
        ("", "empty", None),
        (b"PK\x03\x04", "spreadsheet", None),
    ],
)
def test_what_is_unclear_is_named_and_an_option_settles_it(read, text, cause, option):
    with pytest.raises(HarnessError, match=cause):
        read(text)
    if option:
        assert joules(read(text, **option)) == pytest.approx(1500)


@pytest.mark.parametrize(("stamp", "seconds", "rate"), [("%d.%m.%Y %H:%M", 180, 1), ("%Y-%m-%d %H:%M:%S", 10, 10)])
def test_rows_that_share_a_stamp_are_spread_out(read, stamp, seconds, rate):
    log = read(ramp("time,power_w", f"{{t:{stamp}}},{{w}}", seconds, rate))
    assert joules(log) == pytest.approx(100 * seconds + 5 * seconds**2, rel=1e-4)
    assert codes(log) == ["power_times_rounded"]


def test_our_log_sums_its_rows_even_when_its_timestamps_are_rounded(read):
    rounded = read(
        "\n".join(line.replace(line[:12], "1.75297E+09") if line[:1].isdigit() else line for line in OURS.split("\n"))
    )
    assert (joules(read(OURS)), joules(rounded), rounded.clock) == (1550, 1550, "relative")


def test_our_log_with_rows_removed_is_integrated_again(read):
    header, *rows = OURS.splitlines(True)
    assert joules(read(header + "".join(rows[::2]))) == 1600


@pytest.mark.parametrize(
    ("name", "cell", "energy_j", "warnings"),
    [
        ("counter_j", lambda j, s: 5000 + 1.1 * j, 1650, []),
        ("Energy", lambda j, s: 1100 * j, 1650, []),
        ("energy_wh", lambda j, s: 1.1 * j / 3600, 1650, []),
        ("counter_j", lambda j, s: j + (5000 if s < 5 else 0), 1500, ["power_counter"]),
        ("counter_j", lambda j, s: 5000, 1500, ["power_counter"]),
        ("TOTEC", lambda j, s: f"{2.69441e11 + 1000 * j:.5E}", 1500, ["power_counter"]),
        ("energy_j", lambda j, s: 100 + 10 * s, 1500, []),
    ],
)
def test_a_counter_is_used_only_where_it_is_one(read, name, cell, energy_j, warnings):
    log = read(ramp(f"time_s,power_w,{name}", lambda s, w, j, **_: f"{s},{w},{cell(j, s)}"))
    assert (joules(log), codes(log)) == (pytest.approx(energy_j), warnings)


def test_a_gap_is_a_warning(read):
    assert codes(read(PLAIN + f"{UNIX + 500},100.0\n")) == ["power_gap"]


@pytest.mark.parametrize(
    ("text", "options", "clock", "shift_s"),
    [
        (SMI, {}, "local", 0),
        (SMI, {"zone": "Europe/Berlin"}, "unix", -7200),
        (SMI, {"zone": "-05:30", "offset_s": 2}, "unix", 19802),
        (ramp("time,power_w", "{t:%Y-%m-%d %H:%M:%S}+02:00,{w}"), {"zone": "UTC"}, "unix", -7200),
        (ramp("time_s,power_w", "{s},{w}"), {"offset_s": UNIX}, "unix", 0),
    ],
)
def test_zones_and_offsets(read, text, options, clock, shift_s):
    log = read(text, **options)
    assert (log.clock, log.gpus[0].time_s[0]) == (clock, UNIX + shift_s)


def test_the_end_of_summer_time_needs_a_zone(read):
    stamps = [f"02:59:{second}" for second in range(55, 60)] + [f"02:00:0{second}" for second in range(6)]
    text = "time,power_w\n" + "".join(f"2025-10-26 {stamp},100\n" for stamp in stamps)
    with pytest.raises(HarnessError, match="--power-zone"):
        read(text)
    assert joules(read(text, zone="Europe/Berlin")) == 1000


def test_the_order_of_day_and_month(read):
    text = "time,power_w\n01/02/2025 23:59:58,100\n01/02/2025 23:59:59,100\n"
    assert codes(read(text)) == ["power_date_order"]
    for log in (read(text, date_order="dmy"), read(text + "02/02/2025 00:00:00,100\n")):
        assert datetime.fromtimestamp(log.gpus[0].time_s[0], UTC).month == 2


def test_clocks_memory_and_throttling_come_from_nvidia_smi(read):
    header = "timestamp, power.draw [W], clocks.current.sm [MHz], memory.used [MiB], clocks_event_reasons.active"
    gpu = read(ramp(header, "{u}, {w} W, 1410 MHz, 3 MiB, 0x{n:016x}", seconds=4)).gpus[0]
    assert (gpu.gpu_clock_mhz[0], gpu.memory_used_bytes[0]) == (1410, 3 * 2**20)
    assert gpu.throttled.tolist() == [False, False, False, False, True]
    flags = "timestamp, power.draw, clocks_event_reasons.sw_power_cap, clocks_event_reasons.hw_thermal_slowdown"
    assert gpu.throttle_reasons[-1] == 0x04
    assert read(ramp(flags, "{u}, {w}, Not Active, Active")).gpus[0].throttle_reasons[0] == 0x40


def test_a_packed_log_is_read_and_its_size_is_limited(tmp_path, monkeypatch):
    path = tmp_path / "log.csv.gz"
    path.write_bytes(gzip.compress(PLAIN.encode()))
    assert joules(read_power_log(path)) == 1500
    monkeypatch.setattr(textlines, "MAX_LOG_BYTES", 100)
    with pytest.raises(HarnessError, match="is over"):
        read_power_log(path)


def damaged(data, chance):
    for _ in range(chance.randint(1, 6)):
        at, length = chance.randrange(len(data) + 1), chance.choice([0, 1, 1, 3, 40, len(data)])
        noise = [b"", chance.randbytes(2), data[chance.randrange(len(data) + 1) :][:60]]
        noise += [bytes([byte]) for byte in b'\n",;:.-09eE #\0'] + [b"nan", b"1e400", b"9" * 30]
        data = data[:at] + chance.choice(noise) + data[at + length :]
    return data


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", [*SAME, "ours"])
def test_random_damage_gives_sound_figures_or_a_message(read, name):
    chance, sample = random.Random(name), SAME.get(name, OURS)
    for _ in range(25):
        try:
            log = read(damaged(sample if isinstance(sample, bytes) else sample.encode(), chance))
        except HarnessError as error:
            assert error.remedy
            continue
        assert joules(log) is None or 0 <= joules(log) < np.inf
        for gpu in log.gpus:
            assert gpu.time_s is None or (np.diff(gpu.time_s) > 0).all()
            assert gpu.counter_j is None or (np.diff(gpu.counter_j) >= 0).all()
