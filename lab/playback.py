"""Writes a recorded trace into folders as its job would, with its times moved to now."""

import gzip
import threading
import time
from contextlib import ExitStack
from pathlib import Path

import orjson

DATA = Path(__file__).parents[1] / "tests" / "data"


class Playback:
    """Plays `case` into one folder per host under `root`, in a thread, while it is entered."""

    def __init__(self, case, root):
        self.truth = orjson.loads((case / "truth.json").read_bytes())
        self._records = []
        self._paths = []
        for source in sorted(case.glob("*.jsonl.gz")):
            lines = gzip.decompress(source.read_bytes()).splitlines()
            records = [orjson.loads(line) for line in lines]
            path = root / records[0]["host"] / source.stem
            path.parent.mkdir(parents=True, exist_ok=True)
            self._paths.append(path)
            due = 0
            for record in records:
                due = max(due, record["ts"])  # A file keeps its order, whatever its times say.
                self._records.append((due, path, record))
        self._records.sort(key=lambda item: item[0])
        self.folders = sorted({path.parent for path in self._paths})
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._play, daemon=True)

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.stop()

    def start(self, skip_s=0.0):
        """The first `skip_s` of the recording lie in the past, and are written at once."""
        self._shift_ns = time.time_ns() - self._records[0][0] - int(skip_s * 1e9)
        self._thread.start()
        return self

    def stop(self):
        self._stopped.set()
        self._thread.join()

    @property
    def lead_s(self):
        """From the first record to the fault."""
        return (self.truth["onset_ns"] - self._records[0][0]) / 1e9

    @property
    def onset_ns(self):
        """When the fault sets in, on this machine's clock."""
        return self.truth["onset_ns"] + self._shift_ns

    def _play(self):
        with ExitStack() as stack:
            files = {path: stack.enter_context(path.open("ab", 0)) for path in self._paths}
            for due, path, record in self._records:
                if self._stopped.wait(max(0, due + self._shift_ns - time.time_ns()) / 1e9):
                    return
                moved = record | {"ts": record["ts"] + self._shift_ns}
                files[path].write(orjson.dumps(moved) + b"\n")
