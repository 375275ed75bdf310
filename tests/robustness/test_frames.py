"""The wire decoder, on frames whose checksum is right and whose content is not."""

import contextlib

import msgspec
import pytest
import zstandard

from rankwatch import ranks
from rankwatch.errors import FormatError
from rankwatch.limits import MAX_UNPACKED_MESSAGE_BYTES
from rankwatch.rules import Rules
from rankwatch.streams.detect.judge import Judge
from rankwatch.streams.join.joiner import Joiner
from rankwatch.wire import BATCHES, WINDOWS
from tests.robustness.inputs import with_odd_bytes, with_odd_value
from tests.stored.frames import READERS, VERSIONS, repacked, unpacked
from tests.support.records import EPOCH

SAMPLES = VERSIONS[-1]


@pytest.mark.parametrize("name", READERS)
def test_a_frame_is_decoded_or_refused_with_a_format_error(name, rounds):
    frame = (SAMPLES / name).read_bytes()
    tree, body = unpacked(frame), zstandard.decompress(frame[4:])
    refused = 0
    for random in rounds(100):
        damaged = [with_odd_bytes(frame, random)]
        damaged.append(frame[:4] + zstandard.compress(with_odd_bytes(body, random)))
        with contextlib.suppress(OverflowError):  # A number that MessagePack cannot hold.
            damaged.append(repacked(frame, with_odd_value(tree, random)))
        for each in filter(None, damaged):
            try:
                READERS[name](each)
            except FormatError:
                refused += 1
    assert refused > 100


@pytest.mark.parametrize("name", READERS)
@pytest.mark.parametrize(
    "body",
    [b"\x81\xa1x" + b"\x91" * 10**6, b"\xdd\xff\xff\xff\xff", b"\xdf\xff\xff\xff\xff", b""],
    ids=["deep", "endless list", "endless map", "empty"],
)
def test_a_monstrous_body_is_refused(name, body):
    with pytest.raises(FormatError):
        READERS[name]((SAMPLES / name).read_bytes()[:4] + zstandard.compress(body))


@pytest.mark.parametrize("says_its_size", [True, False])
def test_a_zstd_bomb_is_not_unpacked(says_its_size):
    packer = zstandard.ZstdCompressor(write_content_size=says_its_size)
    with pytest.raises(FormatError, match="unpacks to more than"):
        BATCHES.decode(b"RWE\x01" + packer.compress(bytes(MAX_UNPACKED_MESSAGE_BYTES + 1)))


def test_an_odd_events_message_leaves_both_stages_able_to_go_on(rounds):
    frame = (SAMPLES / "events.bin").read_bytes()
    tree, applied = unpacked(frame), 0
    for random in rounds(150):
        try:
            batch = BATCHES.decode(repacked(frame, with_odd_value(tree, random)))
        except (FormatError, OverflowError):
            continue
        joiner, judge = Joiner(), Judge(lambda job: Rules())
        for message in joiner.apply(batch, EPOCH) + joiner.flush(EPOCH, force=True):
            judge.apply(WINDOWS.decode(WINDOWS.encode(message)), EPOCH)
        judge.tick(EPOCH)
        msgspec.json.encode(judge.reports(EPOCH))
        Joiner(snapshot=joiner.snapshot())
        Judge(lambda job: Rules(), judge.snapshot())
        applied += 1
    assert applied > 10


def test_a_large_group_has_one_form_however_it_is_cut_into_ranges(rounds):
    for random in rounds(100):
        items, start = [], 0
        for length in [5000, *random.choices([0, 1, 1, 2, 3, 4, 9], k=6)][
            :: random.choice([1, -1])
        ]:
            step = random.randint(1, 3)
            items.append(start if length == 1 else (start, start + length * step, step))
            start += max(length - 1, 0) * step + random.randint(1, 3)
        random.shuffle(items)
        assert ranks.canonical(items) == ranks.compress(ranks.expand(items))
