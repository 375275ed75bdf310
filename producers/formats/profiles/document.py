"""What the formats that are parsed in one piece have in common."""

import codecs
from abc import abstractmethod
from typing import TypeVar

import msgspec

from rankwatch.errors import InputError
from rankwatch.producers.formats.base.format import Output, Reader

T = TypeVar("T")

_CONTROL_TO_SPACE = bytes.maketrans(bytes(range(32)), b" " * 32)


class Document(Reader):
    """Collects the file's bytes."""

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


class JsonDocument(Document):
    """A JSON format. It is recognised by its `signature`, not by a line."""

    def __init__(self, out: Output) -> None:
        super().__init__(out)
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")

    def read(self, block: bytes, line: int, count: int) -> None:
        # Profilers copy the names of kernels and threads into their output unescaped, with any
        # control characters and invalid UTF-8 that they hold. JSON allows neither.
        text = bytearray(self._utf8.decode(block), "utf-8")  # It translates faster than bytes.
        self._data += text.translate(_CONTROL_TO_SPACE)

    def _json(self, data: bytearray, shape: type[T]) -> T:
        try:
            return msgspec.json.decode(data, type=shape)
        except msgspec.ValidationError as error:
            raise InputError(f"not a {self.name} file as this release knows it: {error}") from None
        except (msgspec.DecodeError, RecursionError) as error:
            raise InputError(
                f"the {self.name} file is cut short or damaged ({error}): copy or record it again"
            ) from None
