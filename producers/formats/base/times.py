"""ISO 8601 times, read alike on every Python."""

import re
import sys
from datetime import datetime

_FRACTION_AND_ZONE = re.compile(r"(?<=:\d\d)(?:[.,](\d+))?(?:(Z)|([+-]\d\d):?(\d\d)?)?$")


def iso_time(text: str) -> datetime:
    """Raises ValueError for anything else."""
    if sys.version_info < (3, 11):
        text = _FRACTION_AND_ZONE.sub(_as_isoformat_writes, text, count=1)
    return datetime.fromisoformat(text)


def _as_isoformat_writes(match: re.Match[str]) -> str:
    """Python 3.10 reads only fractions of three or six digits, and zones as +HH:MM."""
    fraction, utc, hours, minutes = match.groups("")
    zone = "+00:00" if utc else hours and f"{hours}:{minutes or '00'}"
    return (fraction and f".{fraction:0<6.6}") + zone
