import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.analysis.base import numbers
from harness.analysis.base.bounds import share_between


@pytest.mark.parametrize(
    ("figure", "text"),
    [
        (numbers.nanoseconds(4_322_513), "4.32 ms"),
        (numbers.nanoseconds(999_900), "1.00 ms"),
        (numbers.nanoseconds(12), "12 ns"),
        (numbers.milliseconds(72_000), "72.0 s"),
        (numbers.plain(12345.6), "12,346"),
        (numbers.plain(0.00123456, "J"), "0.00123 J"),
        (numbers.count(1198), "1,198"),
        (numbers.share(0.0001), "<0.1%"),
        (numbers.share(0.9999), ">99.9%"),
        (numbers.share(0), "0.0%"),
        (numbers.size(3 * 2**30), "3.00 GiB"),
        (numbers.prefixed(3.35e12, "B/s"), "3.35 TB/s"),
        (numbers.interval(16.72, 15.41, 18.5, "J"), "16.7 J (15.4–18.5)"),
        (numbers.with_spread(12.34, 0.41), "12.3 ±0.4"),
        (numbers.with_spread(12.34, 0.004), "12.3 ±0.004"),
        (numbers.change(-0.052), "-5.2%"),
    ],
)
def test_figures_have_three_digits_and_a_unit(figure, text):
    assert figure.text == text


@pytest.mark.parametrize("value", [None, float("nan"), float("inf")])
def test_unknown_is_never_a_number(value):
    for show in (numbers.plain, numbers.count, numbers.share, numbers.ratio, numbers.size, numbers.milliseconds):
        assert numbers.marked(show(value), "~") == numbers.UNKNOWN


@given(st.floats(1e-12, 1e15))
def test_rounding_moves_a_figure_by_half_a_percent_at_most(value):
    assert float(numbers.plain(value).text.replace(",", "")) == pytest.approx(value, rel=0.005, abs=0)


@pytest.mark.parametrize("percent", [99, 99.9, 99.94, 99.99, 100])
def test_a_share_is_never_rounded_across_its_limit(percent):
    limit = round(percent / 100, 6)
    for within in range(19_700, 20_001):
        share = within / 20_000
        low, _ = share_between(share, 1.5, limit).text.split("–")
        _, high = share_between(0.5, share, limit).text.split("–")
        for text in numbers.share_against(share, limit).text, low, high:
            assert (float(text.strip(">%")) >= percent) == (share >= limit), text
    assert [numbers.share_against(one, 0.99).text for one in (0.9895, 0.985)] == ["98.95%", "98.5%"]
