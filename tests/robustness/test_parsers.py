"""Whatever a reader makes of a damaged file, every later hop can take."""

from pathlib import Path

import pytest

from rankwatch.batches import Batch, Skips
from rankwatch.producers.formats import READERS
from rankwatch.producers.formats.decoder import Decoder
from rankwatch.wire import BATCHES
from tests.robustness.inputs import INPUTS, damaged
from tests.robustness.path import WholePath
from tests.support.records import EPOCH


def read(data, piece=1 << 20, read_ns=None):
    decoder, segments = Decoder(Path("no-such-folder/events_rank_1.log")), []
    for at in range(0, len(data), piece):
        segments += decoder.feed(data[at : at + piece], read_ns)
    return decoder, segments + decoder.finish()


def test_the_inputs_are_sound_and_cover_every_format():
    formats = set()
    for name, data in INPUTS.items():
        decoder, segments = read(data)
        assert (decoder.rejected, decoder.problems) == (None, []), name
        assert any(events for _, events in segments), name
        formats.add(decoder.format)
    assert formats == {reader.name for reader in READERS}


@pytest.mark.parametrize("name", INPUTS)
def test_a_damaged_file_is_read_skipped_or_refused(name, rounds):
    for random in rounds(100):
        data = damaged(name, random)
        decoder, segments = read(data, random.choice([97, 1 << 20]), random.choice([None, EPOCH]))
        assert bool(decoder.skipped) == bool(decoder.problems)
        assert "\n" not in (decoder.rejected or "")
        skips = Batch("job", "host", skips=[Skips("file", decoder.skipped, decoder.problems)])
        assert BATCHES.decode(BATCHES.encode(skips)) == skips
        path = WholePath()
        for meta, events in segments:
            path.send(meta, events)
        path.tick()
        path.take_over()
