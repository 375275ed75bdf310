import msgspec
import pytest
import zstandard

from rankwatch.batches import Batch, Chunk
from rankwatch.errors import FormatError
from rankwatch.events import Begin, End, Group, Meta
from rankwatch.windows import Lane, Pulse, Window, Windows
from rankwatch.wire import BATCHES, WINDOWS, Codec

META = Meta(ts=1, v=1, rank=3)
EVENTS = [
    Group(ts=2, group="world", ranks=[(0, 8, 1), 9]),
    Begin(ts=3, id=0, cat="coll", name="barrier", group="world", seq=0),
    End(ts=4, id=0),
]
BATCH = Batch("job", "host", [Chunk(META, "file", 0, EVENTS)])
FRAME = BATCHES.encode(BATCH)
LANE = Lane("coll", "world", "digest", None, 1, 1, [0], [("barrier", 0, None)])


@pytest.mark.parametrize(
    ("codec", "value"),
    [
        (BATCHES, BATCH),
        (WINDOWS, Windows("job", "host", [Window(META, 5, 4, 4, lanes=[LANE])])),
        (WINDOWS, Pulse([0, 3])),
    ],
)
def test_a_message_survives_the_wire(codec, value):
    assert codec.decode(codec.encode(value)) == value


def test_a_field_from_a_later_release_is_ignored():
    body = msgspec.msgpack.encode({"job": "job", "host": "host", "later": 1})
    assert BATCHES.decode(FRAME[:4] + zstandard.compress(body)) == Batch("job", "host")


def test_a_later_version_says_what_to_upgrade():
    with pytest.raises(FormatError, match="upgrade the workers"):
        BATCHES.decode(FRAME[:3] + b"\xff" + FRAME[4:])


def test_a_frame_of_another_kind_is_refused():
    with pytest.raises(FormatError, match="not a rankwatch windows message"):
        WINDOWS.decode(FRAME)


def test_a_frame_cut_anywhere_is_refused():
    for length in range(len(FRAME)):
        with pytest.raises(FormatError):
            BATCHES.decode(FRAME[:length])


def test_a_damaged_byte_never_gives_another_message():
    for place in range(len(FRAME)):
        damaged = bytearray(FRAME)
        damaged[place] ^= 0x55
        try:
            decoded = BATCHES.decode(bytes(damaged))
        except FormatError:
            continue
        assert decoded == BATCH


def test_a_frame_is_not_unpacked_past_the_limit():
    codec = Codec("note", b"N", 1, str, limit=100)
    with pytest.raises(FormatError, match="more than 100 bytes"):
        codec.decode(codec.encode("x" * 1000))
