"""One line of the text format of Prometheus."""

import math
import re
from typing import NamedTuple

from rankwatch.producers.formats.telemetry.records import name, time_ns

_SAMPLE = re.compile(r"\s*(?:\{(.*)\})?\s*([^\s{}]+)(?:\s+(\d{1,16}))?")
_LABEL = re.compile(r'\b(\w+)\s*=\s*"([^"\\]*(?:\\.[^"\\]*)*)"')
_BLANKS = ((2**31 - 16, 2**31), (2**32 - 1, 2**32), (2**47, 2**47 + 16), (2**63 - 2048, math.inf))
"""The ranges in which exporters have their marks for "no reading"."""


class Sample(NamedTuple):
    labels: dict[str, str]
    """By their names in lower case."""
    value: float
    ts: int | None


def sample_after(metric: re.Match[str]) -> Sample | None:
    """What follows a metric's name. None for "no reading"; ValueError for a damaged line."""
    found = _SAMPLE.fullmatch(metric.string, metric.end())
    try:
        value = float(found[2] if found else "")
    except ValueError:
        found = None
    if not found:
        raise ValueError(f"{metric[0]} is not followed by labels and a number such as 0.5")
    if math.isnan(value) or value < 0 or any(low <= value <= high for low, high in _BLANKS):
        return None
    pairs = _LABEL.findall(found[1] or "")
    labels = {key.lower(): name(text) for key, text in pairs if text not in ("", "NOT_SET")}
    return Sample(labels, value, time_ns(int(found[3]) * 1_000_000) if found[3] else None)
