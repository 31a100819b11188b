"""Dates and times of day, in the spellings that spreadsheets and people use."""

import calendar
import datetime
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trainkit.data.tables.cells import to_numpy

_TIME = (
    r"(?P<hour>\d{1,2})[:.](?P<minute>\d{2})(?:[:.](?P<second>\d{2})(?:[.,]\d+)?)?\s*(?P<half>[ap]m)?"
    r"\s*(?P<zone>(?:z|utc|gmt)?\s*(?:(?P<sign>[+-])(?P<zone_hours>\d{2})(?::?(?P<zone_minutes>\d{2}))?)?)"
)
_PART, _GAP = r"\d{1,4}|[a-z]{3,9}", r"(?:st|nd|rd|th)?[-/., 年月]+"
DATE = (
    rf"^(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?(?P<a>{_PART})(?P<gap>{_GAP})(?P<b>{_PART})"
    rf"(?:{_GAP}(?P<c>\d{{1,4}})日?(?:[t ,]+{_TIME})?)?$"
)
TIME = rf"^{_TIME}$"
COMPACT = r"^((?:19|20)\d\d)(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])$"  # 20210304
_NAMES = "january february march april may june july august september october november december".split()  # noqa: SIM905
MONTHS = {spelling: number for number, name in enumerate(_NAMES, 1) for spelling in (name, name[:3], name[:4])}
PARTS = {
    "days": "whole days since 1970-01-01",
    "day_of_year": "1 on 1 January",
    "weekday": "0 on Monday, 6 on Sunday",
    "hour": "hours since midnight, with their fraction",
}
DAY = 86_400


@dataclass
class Dates:
    """Seconds since 1970 by the clock, under each order of day and month. NaN where that order cannot read the text."""

    day_first: np.ndarray
    month_first: np.ndarray
    zones: np.ndarray  # seconds ahead of UTC, or NaN
    last_year: int  # of the hundred that two digits stand for
    yearfirst: bool
    short_years: np.ndarray  # the years that were written so
    versions: bool  # whether they look more like 1.2.3 than like dates

    def order(self) -> bool | None:
        """Whether days come first, if the dates show it."""
        lead = len(self.only(True)) - len(self.only(False))
        return lead > 0 if lead else None

    def only(self, dayfirst: bool) -> np.ndarray:
        """The dates that no other order can read."""
        this, other = (self.day_first, self.month_first) if dayfirst else (self.month_first, self.day_first)
        return np.flatnonzero(np.isfinite(this) & np.isnan(other))

    @property
    def ambiguous(self) -> np.ndarray:
        return np.flatnonzero(np.isfinite(self.day_first + self.month_first) & (self.day_first != self.month_first))


def _fields(text: pa.Array, pattern: str) -> dict[str, pa.Array]:
    found = pc.extract_regex(pc.utf8_lower(text), pattern)
    return {field.name: pc.struct_field(found, field.name) for field in found.type}


def _equal(field: pa.Array, value: object) -> np.ndarray:
    return to_numpy(pc.equal(field, value).fill_null(False))


def _integers(field: pa.Array, absent: float = np.nan) -> np.ndarray:
    values = to_numpy(pc.if_else(pc.utf8_is_digit(field), field, None).cast(pa.float64()))
    return np.where(_equal(field, ""), absent, values)


def _seconds(fields: dict[str, pa.Array]) -> np.ndarray:
    hour, minute, second = (_integers(fields[name], 0) for name in ("hour", "minute", "second"))
    half = to_numpy(pc.index_in(fields["half"], pa.array(["am", "pm"])).fill_null(-1))
    hour = np.where(half >= 0, hour % 12 + 12 * half, hour)
    return np.where((hour <= 24) & (minute < 60) & (second <= 60), hour * 3600 + minute * 60 + second, np.nan)


def _zones(fields: dict[str, pa.Array]) -> np.ndarray:
    ahead = _integers(fields["zone_hours"], 0) * 3600 + _integers(fields["zone_minutes"], 0) * 60
    return np.where(_equal(fields["zone"], ""), np.nan, np.where(_equal(fields["sign"], "-"), -ahead, ahead))


def read_times(text: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Seconds since midnight by the clock, and each one's zone."""
    fields = _fields(text, TIME)
    return _seconds(fields), _zones(fields)


def _last_year(short: np.ndarray, full: np.ndarray) -> int:
    """Ends the hundred years that keep a column's dates together, and not far in the future."""
    now, short, full = datetime.date.today().year, np.unique(short), full[full >= 1000]
    if not len(full) and not len(short):
        return now
    if not len(full):
        gaps = np.diff(short, append=short[0] + 100)
        # The years start after their widest gap. One that has the present in it counts double.
        start = short[(np.argmax(gaps * (1 + ((now - short) % 100 < gaps))) + 1) % len(short)]
        full = start + (short - start) % 100
        full += (now + 15 - (full.min() + full.max()) / 2) // 100 * 100
    return int(max(full.max(), min((full.min() + full.max()) // 2 + 50, max(full.max(), now) + 15)))


def _starts_with_years(first: np.ndarray, last: np.ndarray) -> bool:
    """If the last part is a day, and the first cannot be one, or changes as slowly as years do."""
    if not len(first) or last.min() < 1 or last.max() > 31:
        return False
    years, days = np.unique(first), np.unique(last)
    unbroken = np.ptp(years) < 2 * len(years) and years[0] > 1  # unlike the 1st, or the last day, of each month
    return bool(
        years[-1] > 31 or (unbroken and len(days) >= max(12, 2 * len(years)) and (years[0] < 28 or days[-1] > 29))
    )


def read_dates(text: pa.Array, last_year: int | None = None, yearfirst: bool | None = None) -> Dates:
    """`yearfirst` is for dates such as 21-03-04. What is not given is settled from `text`."""
    fields = _fields(pc.replace_substring_regex(text, COMPACT, r"\1-\2-\3"), DATE)
    a, b, c = (_integers(fields[name]) for name in "abc")
    two_digits = (a < 100) & (b <= 12) & (c < 100)
    yearfirst = _starts_with_years(a[two_digits], c[two_digits]) if yearfirst is None else yearfirst
    a_name, b_name = (
        np.array([*MONTHS.values(), np.nan])[to_numpy(pc.index_in(fields[name], pa.array(MONTHS)).fill_null(-1))]
        for name in "ab"
    )
    month_only, dotted = _equal(fields["c"], ""), _equal(fields["gap"], ".")  # nobody writes month.day.year
    year_first, clock = (a > 999) | (two_digits & yearfirst), _seconds(fields)
    late_year = np.where(month_only, np.where((b > 999) & ~dotted, b, np.nan), c)
    year = np.where(year_first, np.where(month_only & dotted, np.nan, a), late_year)
    short = year < 100
    last_year = last_year or _last_year(year[short], year[~short])
    year = np.where(short, last_year - (last_year - year) % 100, year)
    lone_digit = {name: _equal(pc.utf8_length(fields[name]), 1) for name in "ac"}
    versions = bool((short & lone_digit["c"]).any() or (short & dotted & lone_digit["a"]).all())

    def under(day_first: np.ndarray) -> np.ndarray:
        day_first = np.isfinite(b_name) | (day_first & np.isnan(a_name)) & ~month_only
        month = np.where(year_first | day_first, np.fmin(b, b_name), np.fmin(a, a_name))
        day = np.where(month_only, 1, np.where(year_first, c, np.where(day_first, a, b)))
        valid = (year >= 1000) & (month >= 1) & (month <= 12) & (day >= 1)
        months = np.where(valid, (year - 1970) * 12 + month - 1, 0).astype("int64").astype("datetime64[M]")
        first, following = (start.astype("datetime64[D]").astype("int64") for start in (months, months + 1))
        return np.where(valid & (day <= following - first), (first + day - 1) * DAY + clock, np.nan)

    return Dates(
        under(np.ones_like(dotted)), under(dotted), _zones(fields), last_year, yearfirst, year[short], versions
    )


def date_parts(seconds: np.ndarray) -> dict[str, np.ndarray]:
    """A date as numbers that a model can use: the trend, the season, the week and the day."""
    days = np.floor(seconds / DAY)
    new_year = (
        np.nan_to_num(days).astype("int64").astype("datetime64[D]").astype("datetime64[Y]").astype("datetime64[D]")
    )
    weekday = (days + calendar.THURSDAY) % 7  # 1970 began on one
    return dict(zip(PARTS, (days, days - new_year.astype("int64") + 1, weekday, (seconds - days * DAY) / 3600)))
