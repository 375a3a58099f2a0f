"""Reads and writes durations, sizes, counts and percentages as people spell them."""

import re

from cachectl.errors import UsageError

_NUMBER = r"(\d{1,18}(?:\.\d{1,9})?|\.\d{1,9})"
_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}
_DURATION_PART = re.compile(rf"{_NUMBER}\s*(ms|[smhdw])\s*", re.ASCII)
_SIZE = re.compile(rf"{_NUMBER}\s*(?:([kmgt])(i?b)?|b)?", re.ASCII)
_COUNT = re.compile(rf"{_NUMBER}\s*([kmb]?)", re.ASCII)
_GROUPED = re.compile(r"\d{1,3}(?:[,_]\d{3})+(?![\d,_])", re.ASCII)


def _plain(text: str) -> str:
    """Lower case, without thousands separators. `1,5` keeps its comma and is refused later."""
    text = text.strip().lower()
    grouped = _GROUPED.match(text)
    return re.sub("[,_]", "", grouped[0]) + text[grouped.end() :] if grouped else text


def parse_duration(text: str) -> float:
    """Seconds, from `250ms`, `90s`, `1h30m`, `2d` or a bare number."""
    plain = _plain(text)
    if re.fullmatch(_NUMBER, plain, re.ASCII):
        return float(plain)
    if not plain or _DURATION_PART.sub("", plain):
        raise UsageError(f"'{text}' is not a duration such as 250ms, 90s, 10m, 1h30m or 2d")
    return sum(float(number) * _SECONDS[unit] for number, unit in _DURATION_PART.findall(plain))


def parse_size(text: str) -> int:
    """Bytes. As in redis.conf, `1mb` and `1MiB` are 1024² bytes and `1m` is a million."""
    match = _SIZE.fullmatch(_plain(text))
    if not match:
        raise UsageError(f"'{text}' is not a size such as 512, 100kb, 512mb or 2GiB")
    number, prefix, binary = match.groups()
    power = "kmgt".index(prefix) + 1 if prefix else 0
    return round(float(number) * float(1024 if binary else 1000) ** power)


def parse_count(text: str) -> int:
    match = _COUNT.fullmatch(_plain(text))
    if match:
        value = float(match[1]) * {"": 1, "k": 1e3, "m": 1e6, "b": 1e9}[match[2]]
        if abs(value - round(value)) < 1e-6:
            return round(value)
    raise UsageError(f"'{text}' is not a whole number such as 5000, 5,000,000 or 5M")


def parse_number(text: str) -> float:
    if not re.fullmatch(_NUMBER, _plain(text), re.ASCII):
        raise UsageError(f"'{text}' is not a number such as 2 or 1.5")
    return float(_plain(text))


def parse_growth(text: str) -> float:
    """A factor, from `2x`, `1.5` or `+50%`."""
    match = re.fullmatch(rf"\+{_NUMBER}\s*%|{_NUMBER}\s*[x×]?", text.strip().lower(), re.ASCII)
    if not match:
        raise UsageError(f"'{text}' is not a factor such as 2x, 1.5 or +50%")
    return 1 + float(match[1]) / 100 if match[1] else float(match[2])


def parse_rate(text: str) -> float:
    """A number a second, from `500`, `500/s` or `2k/m`."""
    count, slash, unit = text.partition("/")
    seconds = {"s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600}.get(unit.strip().lower())
    if (slash and not seconds) or not _COUNT.fullmatch(_plain(count)):
        raise UsageError(f"'{text}' is not a rate such as 500/s or 20k/m")
    return parse_count(count) / (seconds or 1)


def parse_percent(text: str) -> float:
    """A share from 0 up, from `25` or `25%`."""
    match = re.fullmatch(rf"{_NUMBER}\s*%?", text.strip(), re.ASCII)
    if not match:
        raise UsageError(f"'{text}' is not a percentage such as 25 or 12.5%")
    return float(match[1]) / 100


def format_size(size_bytes: float) -> str:
    value = float(size_bytes)
    for unit in ("B", "KiB", "MiB", "GiB"):
        if abs(value) < 1000:
            return f"{value:.0f} {unit}" if unit == "B" or value >= 100 else f"{value:.1f} {unit}"
        value /= 1024
    return f"{value:.1f} TiB"


def format_duration(seconds: float) -> str:
    """At most two units, in a form that `parse_duration` reads."""
    if 0 < seconds < 0.9995:
        return f"{round(seconds * 1000, 3):.3g}ms"
    if seconds < 10:
        return f"{round(seconds, 1):g}s"
    whole = round(seconds)
    for big, small in ("dh", "hm", "ms"):
        step = int(_SECONDS[small])
        if whole >= _SECONDS[big]:
            count, rest = divmod(round(whole / step), int(_SECONDS[big]) // step)
            return f"{count}{big}{rest}{small}" if rest else f"{count}{big}"
    return f"{whole}s"


def format_number(number: float) -> str:
    """A rate or a mean, with decimals only where it is small. It never rounds a little to 0."""
    if 0 < number < 0.01:
        return "<0.01"
    return f"{number:,.{0 if number >= 10 or not number else 1 if number >= 1 else 2}f}"


def format_percent(share: float) -> str:
    """Never rounds a few to 0% or nearly all to 100%."""
    if 0 < share < 0.001:
        return "<0.1%"
    if 0.999 < share < 1:
        return ">99.9%"
    return f"{share:.1%}" if 0 < share < 0.1 or 0.9 < share < 1 else f"{share:.0%}"


def plural(count: float, noun: str, many: str = "") -> str:
    return f"{count:,.0f} {noun if round(count) == 1 else many or noun + 's'}"
