"""The ends of a range of dates, as people type them."""

import re
from dataclasses import dataclass
from datetime import datetime, timedelta, tzinfo

_YEARS = range(1970, 9999)


@dataclass(frozen=True, slots=True)
class Period:
    """A month, a day or an instant, in a zone that may be given later."""

    start: datetime
    end: datetime

    def start_s(self, zone: tzinfo) -> float:
        return self.start.replace(tzinfo=self.start.tzinfo or zone).timestamp()

    def end_s(self, zone: tzinfo) -> float:
        return self.end.replace(tzinfo=self.end.tzinfo or zone).timestamp()


def period(text: str) -> Period:
    is_month = re.fullmatch(r"\d{4}-\d\d", text := text.strip())
    start = datetime.fromisoformat(f"{text}-01" if is_month else text)
    if start.year not in _YEARS:
        raise ValueError("the year is out of range")
    if is_month:
        return Period(start, (start + timedelta(days=31)).replace(day=1))
    is_day = len(text) <= len("2027-01-31")
    return Period(start, start + timedelta(days=is_day))
