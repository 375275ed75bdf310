"""Takes the Python stack of another process with py-spy."""

import os
import shutil
import subprocess
import sysconfig
from typing import NamedTuple

import msgspec

from rankwatch.events import Note
from rankwatch.limits import MAX_NAME_CHARS
from rankwatch.text import printable

_TIMEOUT_S = 20
_TRIES = 3
_INNERMOST, _OUTERMOST = 16, 30


class Frame(NamedTuple):
    path: str
    line: int
    function: str

    def __str__(self) -> str:
        return printable(f"{self.path}:{self.line} in {self.function}"[-MAX_NAME_CHARS:])


Stack = tuple[Frame, ...]
"""Innermost first."""


class NoStack(Exception):
    """The message says why."""


class _Frame(msgspec.Struct):
    name: str
    filename: str
    line: int


class _Thread(msgspec.Struct):
    frames: list[_Frame]
    thread_name: str | None = None


def find_program() -> str | None:
    """Beside rankwatch, where the extra `attach` puts it, or on PATH."""
    return shutil.which("py-spy", path=sysconfig.get_path("scripts")) or shutil.which("py-spy")


def take_stack(program: str, pid: int) -> Stack:
    """That of the main thread.

    With `--nonblocking`, py-spy only reads the process's memory. It never stops or traces it, so
    nothing that happens to py-spy or to us can leave a rank stopped. The price is that a read can
    fail while the stack changes, so it is tried again.
    """
    command = [program, "dump", "--nonblocking", "--json", "--full-filenames", "--pid", str(pid)]
    why = "it shows no Python frame"
    for _ in range(_TRIES):
        try:
            done = subprocess.run(
                command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_TIMEOUT_S
            )
            threads = (
                [] if done.returncode else msgspec.json.decode(done.stdout, type=list[_Thread])
            )
        except subprocess.TimeoutExpired:
            raise NoStack(f"py-spy took over {_TIMEOUT_S} s") from None
        except (OSError, msgspec.DecodeError) as error:
            raise NoStack(f"py-spy does not work: {error}") from None
        if threads:
            # py-spy lists the newest thread first.
            main = next((t for t in threads if t.thread_name == "MainThread"), threads[-1])
            if main.frames:
                return tuple(Frame(f.filename, f.line, f.name) for f in main.frames)
        said = done.stderr.decode(errors="replace").strip()
        if "permission denied" in said.lower() or "not permitted" in said.lower():
            raise NoStack(
                "no right to trace it; run attach as root, or in a container with SYS_PTRACE"
            )
        why = f"py-spy says: {said.splitlines()[0][:MAX_NAME_CHARS]}" if said else why
    raise NoStack(why)


def as_note(ts: int, stack: Stack) -> Note:
    """Its text is the innermost line of the user's own code, as in the capture's notes."""
    own = min(stack, key=_foreignness)
    frames = list(dict.fromkeys(stack))
    del frames[_INNERMOST:-_OUTERMOST]
    line = own._replace(path=os.path.basename(own.path))
    return Note(ts, "stack", str(line), [str(frame) for frame in frames])


def _foreignness(frame: Frame) -> int:
    """0 for the user's code. An installed trainer comes next, before torch and Python's own."""
    if "-packages/" in frame.path:
        return 2 if "-packages/torch/" in frame.path else 1
    return 2 if "/lib/python" in frame.path or frame.path.startswith("<") else 0
