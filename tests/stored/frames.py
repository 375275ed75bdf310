"""The stored samples, and a way into their frames that needs no schema."""

from pathlib import Path

import msgspec
import zstandard

from rankwatch.rules import Rules
from rankwatch.streams.detect.judge import Judge
from rankwatch.streams.join.joiner import Joiner
from rankwatch.wire import BATCHES, WINDOWS

VERSIONS = sorted(Path(__file__).parent.glob("v[0-9]*"), key=lambda folder: int(folder.name[1:]))

READERS = {
    "events.bin": lambda frame: BATCHES.encode(BATCHES.decode(frame)),
    "windows.bin": lambda frame: WINDOWS.encode(WINDOWS.decode(frame)),
    "columns.bin": lambda frame: BATCHES.encode(BATCHES.decode(frame)),
    "sheet.bin": lambda frame: WINDOWS.encode(WINDOWS.decode(frame)),
    "pulse.bin": lambda frame: WINDOWS.encode(WINDOWS.decode(frame)),
    "nodes.bin": lambda frame: WINDOWS.encode(WINDOWS.decode(frame)),
    "join.bin": lambda frame: Joiner(snapshot=frame).snapshot(),
    "detect.bin": lambda frame: Judge(lambda job: Rules(), frame).snapshot(),
}
"""By sample, what opens the frame and writes it again."""


def unpacked(frame):
    return msgspec.msgpack.decode(zstandard.decompress(frame[4:]))


def repacked(frame, tree):
    return frame[:4] + zstandard.compress(msgspec.msgpack.encode(tree))


def lost(stored, kept, where=""):
    """The places of what `stored` holds and `kept` does not."""
    if isinstance(stored, dict) and isinstance(kept, dict):
        return [p for key in stored for p in lost(stored[key], kept.get(key), f"{where}.{key}")]
    if isinstance(stored, list) and isinstance(kept, list) and len(stored) <= len(kept):
        return [p for n, item in enumerate(stored) for p in lost(item, kept[n], f"{where}[{n}]")]
    return [] if stored == kept else [where]
