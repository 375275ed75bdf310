"""The watcher's end of its connection with the supervisor."""

import contextlib
import select
import signal
import socket
import time

LAST_VERDICT_S = 30
"""The longest that anything of rankwatch outlives the command."""
ALIVE = b"."


class Channel:
    """The watcher sends a byte to show that it lives. It receives one when the command ends.

    Any byte but `ALIVE` has the supervisor end the job, and is the code to exit with.
    """

    def __init__(self, connection: socket.socket) -> None:
        self.ended_at: float | None = None
        self.succeeded = False
        self.stop_code: int | None = None
        self._connection = connection

    def stop(self, code: int) -> None:
        if self.stop_code is None:
            with contextlib.suppress(OSError):
                self._connection.send(bytes([code]))
            self.stop_code = code

    def has_ended(self, wait_s: float = 0) -> bool:
        """Waits up to `wait_s` for the command's end. Each call counts as a sign of life."""
        with contextlib.suppress(OSError):
            self._connection.send(ALIVE, socket.MSG_DONTWAIT)
        if self.ended_at is not None:
            time.sleep(wait_s)
        elif select.select([self._connection], [], [], wait_s)[0]:
            self.ended_at = time.monotonic()
            with contextlib.suppress(OSError):
                self.succeeded = self._connection.recv(1) == b"0"
            signal.alarm(LAST_VERDICT_S + 1)  # In case the supervisor was killed.
        return self.ended_at is not None
