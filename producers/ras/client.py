"""The address of a job's RAS, and one bounded query of it."""

import re
import socket
import time
from typing import NamedTuple

from rankwatch.errors import SettingsError
from rankwatch.producers.formats.ras.answer import MAX_ANSWER_BYTES, Answer
from rankwatch.producers.formats.ras.answers import Answers

DEFAULT_ADDRESS = "localhost:28028"
TIMEOUT_S = 30
"""For a whole answer. RAS itself waits 5 s for a silent rank, and longer for several."""
_CONNECT_S = 5
# A release without JSON answers the first line with an error, and the second in text.
_QUERY = b"set format json\nverbose status\n"
_ADDRESS = re.compile(r"(?:\[([\w:.%-]+)\]|([\w.-]+)):(\d{1,5})", re.ASCII)


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> "Address":
        found = _ADDRESS.fullmatch(text)
        if not found or not 0 < int(found[3]) < 65536:
            raise SettingsError(f"the address of RAS must be HOST:PORT, such as {DEFAULT_ADDRESS}")
        return cls(found[1] or found[2], int(found[3]))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    def ask(self) -> Answer:
        """Raises OSError or ValueError. `why_not` puts either into words."""
        deadline = time.monotonic() + TIMEOUT_S
        reader, answer = Answers(), None
        rest, size = b"", 0
        with socket.create_connection(self, _CONNECT_S) as connection:
            connection.sendall(_QUERY)
            while True:
                connection.settimeout(max(deadline - time.monotonic(), 0.001))
                if not (piece := connection.recv(1 << 16)):
                    break
                if (size := size + len(piece)) > MAX_ANSWER_BYTES:
                    raise ValueError(f"its answer is over {MAX_ANSWER_BYTES >> 20} MiB")
                if time.monotonic() > deadline:
                    raise TimeoutError("timed out")
                *lines, rest = (rest + piece).split(b"\n")
                for line in lines:
                    for found in reader.read(line.decode(errors="replace")):
                        answer = found.answer
        for found in (*reader.read(rest.decode(errors="replace")), *reader.finish()):
            answer = found.answer
        if answer is None:
            raise ValueError("its answer is not that of NCCL's RAS")
        return answer


def why_not(error: OSError | ValueError) -> str:
    if isinstance(error, TimeoutError):
        return "no answer in time; the process that listens there may be frozen"
    return getattr(error, "strerror", None) or str(error)


def is_local(host: str) -> bool:
    """Whether an IP address is one of this machine or pod. It sends nothing."""
    try:
        family, kind, _, _, address = socket.getaddrinfo(
            host, 0, type=socket.SOCK_DGRAM, flags=socket.AI_NUMERICHOST
        )[0]
        with socket.socket(family, kind) as probe:
            probe.bind(address)
    except (OSError, UnicodeError):
        return False
    return True
