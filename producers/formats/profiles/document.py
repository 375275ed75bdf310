"""What the formats that are parsed in one piece have in common."""

import re
from abc import abstractmethod
from typing import TypeVar

import msgspec

from rankwatch.errors import InputError
from rankwatch.producers.formats.base.format import Output, Reader

T = TypeVar("T")

_CONTROL = re.compile(r"[\x00-\x1f]")


class Document(Reader):
    """Collects the file's bytes. A JSON format is recognised by its `signature`, not by a line."""

    whole = True

    def __init__(self, out: Output) -> None:
        super().__init__(out)
        self._data = bytearray()

    @staticmethod
    def recognises(line: bytes) -> bool:
        return False

    def read(self, block: bytes, line: int, count: int) -> None:
        self._data += block

    def finish(self) -> None:
        data, self._data = self._data, bytearray()
        self._parse(data)

    @abstractmethod
    def _parse(self, data: bytearray) -> None:
        """Emits the events of the complete file."""

    def _json(self, data: bytearray, shape: type[T]) -> T:
        try:
            try:
                return msgspec.json.decode(data, type=shape)
            except (msgspec.DecodeError, UnicodeError):
                # Profilers copy the names of kernels and threads into their output unescaped.
                text = _CONTROL.sub(" ", data.decode(errors="replace"))
                return msgspec.json.decode(text, type=shape)
        except msgspec.ValidationError as error:
            raise InputError(f"not a {self.name} file as this release knows it: {error}") from None
        except (msgspec.DecodeError, RecursionError) as error:
            raise InputError(
                f"the {self.name} file is cut short or damaged ({error}): copy or record it again"
            ) from None
