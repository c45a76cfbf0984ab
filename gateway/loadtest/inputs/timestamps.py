"""A column of arrival times, as seconds after the first."""

import re
from contextlib import suppress
from datetime import UTC, datetime
from functools import lru_cache

from gateway.loadtest.inputs.rows import Row, numbers

TIME_UNITS_S = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1.0, "days": 86_400.0}

_STAMP = re.compile(
    r"(?P<date>.*?)[ T,]*(?:at )?(?P<hour>\d{1,2}):(?P<minute>[0-5]\d)"
    r"(?::(?P<second>[0-5]\d(?:[.,]\d+)?))?\s*(?P<half>[AP]M)?\s*(?:Z|UTC|GMT)?"
    r"\s*(?:(?P<zone_sign>[+-])(?P<zone_hour>\d\d):?(?P<zone_minute>\d\d)?)?",
    re.IGNORECASE,
)
_NAMED_MONTHS = ("%Y %m %d", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%d %b %y")
_DAY_FIRST = (*_NAMED_MONTHS, "%d %m %Y", "%d %m %y")
_MONTH_FIRST = (*_NAMED_MONTHS, "%m %d %Y", "%m %d %y")
_LONGEST_STAMP = 60
_UNIX_TIMES_S = range(10**9, 4 * 10**9)
_SERIAL_OF_1970 = 25_569  # A spreadsheet counts its days from 1900.


Clock = tuple[float, list[float]]
"""The earliest time in seconds, which is a Unix time if that is known, and each one after it."""


def clock(rows: list[Row], name: str, unit: str | None) -> Clock:
    """Read dates, or numbers in `unit`. Unix times show their own unit."""
    if ":" in (rows[0].text(name) or ""):
        return _dates(rows, name)
    values = numbers(rows, name)
    first = min(values)
    if unit and (shown := unix_unit(first)) and shown != unit and unit in ("s", "days"):
        raise rows[0].error(f"{name} holds Unix times in {shown}, not in {unit}")
    if (unit := unit or unix_unit(first)) is None:
        raise rows[0].error(
            f"the unit of {name} is unknown: name the column offset_s or offset_ms, or give it "
            "with `kneegate schedule import --time-unit`. A spreadsheet's dates are in days"
        )
    unit_s = TIME_UNITS_S[unit]
    start = first - _SERIAL_OF_1970 if unit == "days" and first > _SERIAL_OF_1970 else first
    return start * unit_s, [round((value - first) * unit_s, 6) for value in values]


def is_dated(time_s: float) -> bool:
    """Whether this is a Unix time of this era, and not seconds from some other start."""
    return int(time_s) in _UNIX_TIMES_S


def unix_unit(value: float) -> str | None:
    """Return the unit in which the value is a Unix time of this era, if there is one."""
    units = ("s", "ms", "us", "ns")
    return next((unit for unit in units if is_dated(value * TIME_UNITS_S[unit])), None)


def _dates(rows: list[Row], name: str) -> Clock:
    dates, clocks_s = zip(*(_split(row, name) for row in rows), strict=True)
    readings = []
    for formats in (_DAY_FIRST, _MONTH_FIRST):
        days_s = [_midnight_s(date, formats) for date in dates]
        known_s = [day_s for day_s in days_s if day_s is not None]
        if len(known_s) == len(rows):
            times_s = [day_s - known_s[0] + s for day_s, s in zip(known_s, clocks_s, strict=True)]
            first_s = min(times_s)
            readings.append((known_s[0] + first_s, [round(s - first_s, 6) for s in times_s]))
    if not readings:
        raise _unreadable(rows[days_s.index(None)], name)
    if readings[0][1] != readings[-1][1]:
        raise rows[0].error(
            f"{name} {rows[0].text(name)!r} may be day first or month first: write 2024-01-31"
        )
    first_s, offsets_s = readings[0]
    return first_s if first_s == readings[-1][0] else first_s % TIME_UNITS_S["days"], offsets_s


def _split(row: Row, name: str) -> tuple[str, float]:
    """Return a stamp's date, and the seconds from midnight UTC on that date."""
    text = row.text(name) or ""
    stamp = _STAMP.fullmatch(text) if len(text) <= _LONGEST_STAMP else None
    if stamp is None or (hour := int(stamp["hour"])) > 23:
        raise _unreadable(row, name)
    if stamp["half"]:
        hour = hour % 12 + 12 * (stamp["half"].upper() == "PM")
    minutes = 60 * hour + int(stamp["minute"])
    if stamp["zone_sign"]:
        zone_minutes = 60 * int(stamp["zone_hour"]) + int(stamp["zone_minute"] or 0)
        minutes -= zone_minutes if stamp["zone_sign"] == "+" else -zone_minutes
    return stamp["date"], 60 * minutes + float((stamp["second"] or "0").replace(",", "."))


@lru_cache(maxsize=4096)
def _midnight_s(date: str, formats: tuple[str, ...]) -> float | None:
    words = " ".join(re.findall(r"\w+", date))
    for date_format in formats:
        with suppress(ValueError):
            return datetime.strptime(words, date_format).replace(tzinfo=UTC).timestamp()
    return None


def _unreadable(row: Row, name: str) -> Exception:
    return row.error(f"{name} {row.text(name)!r:.70} is not a time like 2024-01-31 18:15:46.68")
