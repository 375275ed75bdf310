"""Native trace lines, and a way to decode them, for the tests of the readers and the replay."""

from pathlib import Path

import orjson

from rankwatch.producers.formats.decoder import Decoder

EPOCH = 1_800_000_000 * 10**9


def at(seconds):
    return EPOCH + round(seconds * 1000) * 10**6


def line(ev, seconds=0, **keys):
    return orjson.dumps({"ev": ev, "ts": at(seconds), **keys}) + b"\n"


def meta(rank=0, seconds=0, **keys):
    return line("meta", seconds, **{"v": 1, "rank": rank, **keys})


def beats(*seconds):
    return b"".join(line("hb", second) for second in seconds)


def collectives(seconds, group="world", first=0):
    """An all_reduce of 0.1 s that ends at each of `seconds`."""
    call = {"cat": "coll", "name": "all_reduce", "group": group}
    return b"".join(
        line("B", end - 0.1, id=seq, seq=seq, **call) + line("E", end, id=seq)
        for seq, end in enumerate(seconds, first)
    )


def decode(data, piece=1 << 30, path="t", standing=()):
    """The decoder after reading all of `data`, and the Metas and events in the file's order."""
    decoder = Decoder(Path(path), standing)
    segments = [s for i in range(0, len(data), piece) for s in decoder.feed(data[i : i + piece])]
    events, current = [], None
    for segment in segments + decoder.finish():
        if segment.meta is not current:
            current = segment.meta
            events.append(current)
        events += segment.events
    return decoder, events
