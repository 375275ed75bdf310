"""Shows the same output again and again: in place on a terminal, and on each change in a pipe."""

import io
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, redirect_stdout

from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from rankwatch.cli import output
from rankwatch.cli.render.terminal import text

Show = Callable[[Sequence[str]], AbstractContextManager[None]]
"""`with show(notes):` makes what the block prints the next frame."""


class _Frame(io.TextIOWrapper):
    """Stands in for stdout, with its encoding and its colours."""

    def __init__(self) -> None:
        self.content = io.BytesIO()
        self._is_terminal = sys.stdout.isatty()
        super().__init__(self.content, sys.stdout.encoding, write_through=True)

    def isatty(self) -> bool:
        return self._is_terminal


@contextmanager
def redrawing(plain: bool) -> Iterator[Show]:
    """`plain` output is never drawn in place, and nothing is put between its frames."""
    console = Console()
    with ExitStack() as stack:
        if plain or not console.is_terminal or console.is_dumb_terminal:
            draw = _Appender(b"" if plain else b"\n").draw
        else:
            live = Live(console=console, screen=True, auto_refresh=False, redirect_stdout=False)
            draw = _Painter(stack.enter_context(live)).draw

        @contextmanager
        def show(notes: Sequence[str]) -> Iterator[None]:
            with redirect_stdout(_Frame()) as frame:
                yield
            draw(frame.content.getvalue(), notes)

        yield show


class _Painter:
    def __init__(self, live: Live) -> None:
        self._live = live

    def draw(self, frame: bytes, notes: Sequence[str]) -> None:
        # Notes go on top, since the screen's end cuts off the rest.
        head = text(f"rankwatch status at {time.strftime('%H:%M:%S')}; Ctrl-C ends it", "dim")
        warnings = (text(note, "bold yellow") for note in notes)
        body = Text.from_ansi(frame.decode(sys.stdout.encoding))
        self._live.update(Group(head, *warnings, Text(), body), refresh=True)


class _Appender:
    def __init__(self, separator: bytes) -> None:
        self._separator = separator
        self._frame = b""
        self._told: set[str] = set()

    def draw(self, frame: bytes, notes: Sequence[str]) -> None:
        if frame != self._frame:
            sys.stdout.buffer.write(frame + self._separator)
            sys.stdout.buffer.flush()
        # A note that differs only in how long ago something was is no news.
        gists = {"".join(filter(str.isalpha, note)): note for note in notes}
        for gist, note in gists.items():
            if gist not in self._told:
                output.note(note)
        self._frame, self._told = frame, set(gists)
