import msgspec
import pytest
import zstandard
from msgspec.structs import replace

from rankwatch.batches import Batch, Chunk, Origin, Skips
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


def test_the_key_that_chooses_a_batchs_partition_never_changes():
    """A host that moved to another partition would leave its state behind."""
    assert BATCH.key == b"job\0host"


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


def large_batch(last_id=0):
    ends = [End(n, n) for n in range(5000)]
    chunks = [Chunk(META, "file", 0, ends), Chunk(META, "file", 5000, [End(1, last_id)])]
    return Batch("job", "host", chunks, [Skips("file", 2)], Origin("node"), goodbye=True)


def test_a_large_batch_is_decoded_chunk_by_chunk():
    batch = large_batch()
    assert list(BATCHES.decode_in_parts(BATCHES.encode(batch))) == [
        replace(batch, chunks=batch.chunks[:1]),
        replace(batch, chunks=batch.chunks[1:], skips=[]),
    ]


@pytest.mark.parametrize("batch", [BATCH, Batch("job", "host", [], [Skips("f" * 100_000, 1)])])
def test_a_batch_with_few_events_is_one_part(batch):
    assert list(BATCHES.decode_in_parts(BATCHES.encode(batch))) == [batch]


def test_a_bad_chunk_is_refused_after_the_good_ones():
    parts = BATCHES.decode_in_parts(BATCHES.encode(large_batch(last_id=-1)))
    assert len(next(parts).chunks[0].events) == 5000
    with pytest.raises(FormatError, match="damaged events message"):
        next(parts)
