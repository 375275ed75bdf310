"""The life cycle that the local servers share."""

import random
import shutil
import socket
import subprocess
import tempfile
import time
from abc import ABC, abstractmethod
from pathlib import Path
from typing import TypeVar

HOST = "127.0.0.1"
START_TIMEOUT_S = 180
STOP_TIMEOUT_S = 30

_handed_out: set[int] = set()

S = TypeVar("S", bound="Server")


class ServiceError(Exception):
    """A server did not start, or ended by itself. The message is one line."""


def free_port() -> int:
    """A port below the ephemeral range, so that no client takes it while its server is down."""
    while True:
        port = random.SystemRandom().randrange(12_000, 32_000)
        if port in _handed_out:
            continue
        with socket.socket() as probe:
            try:
                probe.bind((HOST, port))
            except OSError:
                continue
        _handed_out.add(port)
        return port


class Server(ABC):
    """A child process that can be stopped and started again on the same port and data.

    As a context manager it starts, and on leaving is killed and its temporary folder removed.
    """

    name: str
    # The log is the sign of readiness because it reads the same under TLS and SASL.
    ready_line: str

    def __init__(self, folder: Path | None = None) -> None:
        self.port = free_port()
        self._temporary = folder is None
        self.folder = folder or Path(tempfile.mkdtemp(prefix=f"rankwatch-{self.name}-"))
        self.folder.mkdir(parents=True, exist_ok=True)
        self.log_path = self.folder / f"{self.name}.log"
        self.process: subprocess.Popen[bytes] | None = None

    @abstractmethod
    def _prepare(self) -> list[str]:
        """Puts programs and files in place, and returns the command to run in `folder`."""

    @property
    def running(self) -> bool:
        return self.process is not None and self.process.poll() is None

    def start(self: S) -> S:
        """Returns once the server accepts clients."""
        if self.running:
            return self
        command = self._prepare()
        with self.log_path.open("ab") as log:
            offset = log.tell()
            # SIGXFSZ stays ignored, so a limit on file size acts as a full disk does.
            self.process = subprocess.Popen(
                command,
                cwd=self.folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                restore_signals=False,
            )
        try:
            self._await_ready(offset)
        except BaseException:
            self.kill()
            raise
        return self

    def stop(self) -> None:
        """Shuts down in good order, keeping the data."""
        if self.process:
            self.process.terminate()
            try:
                self.process.wait(STOP_TIMEOUT_S)
            except subprocess.TimeoutExpired:
                self.kill()

    def kill(self) -> None:
        """Crashes the server, keeping what it had written."""
        if self.process:
            self.process.kill()
            self.process.wait()

    def send_signal(self, number: int) -> None:
        """SIGSTOP freezes the server with its connections open."""
        if self.process:
            self.process.send_signal(number)

    def check(self) -> None:
        """Raises ServiceError unless the server is running."""
        if not self.running:
            raise ServiceError(f"{self.name} ended unexpectedly; see {self.log_path}")

    def close(self) -> None:
        self.kill()
        if self._temporary:
            shutil.rmtree(self.folder, ignore_errors=True)

    def __enter__(self: S) -> S:
        try:
            return self.start()
        except BaseException as error:
            self.__exit__(type(error), error, None)
            raise

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, ServiceError):
            self.kill()  # The message points at a log, so the folder stays.
        else:
            self.close()

    def _await_ready(self, log_offset: int) -> None:
        deadline = time.monotonic() + START_TIMEOUT_S
        while self.ready_line.encode() not in self.log_path.read_bytes()[log_offset:]:
            self.check()
            if time.monotonic() > deadline:
                raise ServiceError(
                    f"{self.name} did not start in {START_TIMEOUT_S} s; see {self.log_path}"
                )
            time.sleep(0.05)
