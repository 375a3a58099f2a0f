import pytest
from hypothesis import given
from hypothesis import strategies as st

from cachectl import units
from cachectl.errors import UsageError
from cachectl.text import escape, unescape

PARSERS = [units.parse_duration, units.parse_size, units.parse_count, units.parse_percent]


@pytest.mark.parametrize(
    ("parse", "spellings", "value"),
    [
        (units.parse_duration, ["250ms", "0.25", ".25s"], 0.25),
        (units.parse_duration, ["1h30m", "90M", "5400", " 1h 30m "], 5400),
        (units.parse_duration, ["2d"], 172_800),
        (units.parse_size, ["512mb", "512 MiB", "0.5GB"], 512 << 20),
        (units.parse_size, ["1m", "1,000,000", "1000000b"], 10**6),
        (units.parse_count, ["5_000_000", "5,000,000", "5M", "5000k"], 5_000_000),
        (units.parse_count, ["1.1k"], 1100),
        (units.parse_percent, ["25", "25%"], 0.25),
    ],
)
def test_spellings_agree(parse, spellings, value):
    assert [parse(text) for text in spellings] == [value] * len(spellings)


@pytest.mark.parametrize("parse", PARSERS)
@pytest.mark.parametrize("text", ["", "-5", "nan", "inf", "1,5", "1e400", "5 apples", "٣", "1..2"])
def test_nonsense_is_refused(parse, text):
    with pytest.raises(UsageError, match="is not a"):
        parse(text)


def test_half_a_key_is_no_count():
    with pytest.raises(UsageError):
        units.parse_count("1.5")


@given(st.sampled_from(PARSERS), st.text("0123456789.,_ mskhdgib%", max_size=12))
def test_parsers_give_a_number_or_a_usage_error(parse, text):
    try:
        value = parse(text)
    except UsageError:
        return
    assert 0 <= value < float("inf")


@given(st.floats(0.001, 1e8))
def test_a_printed_duration_reads_back(seconds):
    assert units.parse_duration(units.format_duration(seconds)) == pytest.approx(seconds, rel=0.051)


def test_percentages_never_round_to_none_or_all():
    shares = [0, 1e-6, 0.5, 0.99999, 1]
    assert list(map(units.format_percent, shares)) == ["0%", "<0.1%", "50%", ">99.9%", "100%"]


@given(st.binary() | st.text().map(str.encode) | st.text("\\x4a\n").map(str.encode))
def test_escaping_is_printable_and_reversible(raw):
    assert escape(raw).isprintable()
    assert unescape(escape(raw)) == raw
