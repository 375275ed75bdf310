"""The stacks and signs of work that a capture writes while its rank makes no progress."""

from itertools import pairwise

from lab.sim.program import NEVER

_FIRST_S = 2.5
_MAIN = "/app/train.py:90 in <module>"
_TORCH = "/venv/site-packages/torch"
STACKS = {
    "step": ["/app/model.py:7 in forward", f"{_TORCH}/nn/modules/module.py:1 in _call_impl", _MAIN],
    "data": [f"{_TORCH}/utils/data/dataloader.py:1 in __next__", _MAIN],
    "saving": [f"{_TORCH}/serialization.py:1 in save", "/app/train.py:70 in keep", _MAIN],
    "unknown": ["/app/train.py:40 in helper", _MAIN],
}


def notes(rank, times, stop):
    """Yields `(time, kind, text, detail)` for each long gap between the rank's records."""
    for since, until in pairwise([*times, min(stop, rank.halt)]):
        at = since + _FIRST_S
        if at >= until:
            continue
        stay = next((stay for stay in rank.stays if stay.begin <= at < stay.end), None)
        frames = STACKS[stay.op.where if stay else "step"]
        own = next(frame for frame in frames if frame.startswith("/app/"))
        yield at, "stack", own.removeprefix("/app/"), frames
        if stay and stay.op.works:
            until = min(until, stay.end, at + 3600)
        elif stay or until == NEVER or _is_in_a_call(rank, at):
            continue
        for second in range(int(until - at) + 1):
            yield at + second, "work", "CPU time", []


def _is_in_a_call(rank, at):
    calls = (span for span in rank.spans if len(span) > 5 and span[4] <= at)
    return any(span[3].end is None or span[3].end > at for span in calls)
