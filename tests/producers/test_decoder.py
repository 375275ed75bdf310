import gzip
import random
import tracemalloc
import zlib
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rankwatch.limits import MAX_LINE_BYTES, MAX_PROBLEMS
from rankwatch.producers.formats import decoder as decoder_module
from rankwatch.producers.formats.base.format import Reader
from rankwatch.producers.formats.decoder import Decoder
from tests.support.records import beats, collectives, decode, line, meta

TRACE = meta(host="nœud") + line("group", group="world", ranks=[0, 1]) + collectives([1, 2, 3])
FORMS = {
    "bom": b"\xef\xbb\xbf" + TRACE,
    "crlf": TRACE.replace(b"\n", b"\r\n"),
    "cr": TRACE.replace(b"\n", b"\r"),
    "blank lines": b"\n" + TRACE.replace(b"\n", b"\n \n"),
    "no last newline": TRACE[:-1],
    "holes": b"\0" * 99 + TRACE.replace(b"\n", b"\n\0\0"),
    "utf-16": TRACE.decode().encode("utf-16"),
    "utf-16 without a mark": TRACE.decode().encode("utf-16-be"),
    "a short hole": b"\0" + TRACE,
    "a hole after the first byte": b"\n" + b"\0" * 99 + TRACE,
    "utf-16-le": TRACE.decode().encode("utf-16-le"),
    "utf-32": TRACE.decode().encode("utf-32"),
    "utf-32-be with a mark": ("\ufeff" + TRACE.decode()).encode("utf-32-be"),
    "utf-32-le": TRACE.decode().encode("utf-32-le"),
    "utf-32-be": TRACE.decode().encode("utf-32-be"),
    "gzip": gzip.compress(TRACE),
    "gzip members": gzip.compress(TRACE[:70]) + gzip.compress(TRACE[70:]) + b"\0" * 9,
}


@pytest.mark.parametrize("piece", [1, 7, 4096])
@pytest.mark.parametrize("form", FORMS)
def test_every_way_of_saving_gives_the_same_events(form, piece):
    decoder, events = decode(FORMS[form], piece)
    assert len(events) == 8
    assert events == decode(TRACE)[1]
    assert (decoder.format, decoder.skipped, decoder.rejected) == ("native", 0, None)


FRAGMENTS = [meta(), meta(1, v=2), meta(None), beats(1), line("new"), b"\n", b"\r", b"\0", b"{"]


@settings(max_examples=200, derandomize=True, deadline=None)
@given(
    st.lists(st.sampled_from(FRAGMENTS) | st.binary(max_size=5), max_size=20).map(b"".join),
    st.integers(1, 50),
    st.none() | st.integers(0, 300),
)
def test_the_size_of_the_pieces_never_matters(data, piece, damage):
    if damage is not None:
        data = gzip.compress(data, mtime=0)
        data = data[:damage] + b"\xff" + data[damage + 1 :]
    results = [decode(data), decode(data, piece)]
    whole, cut = [(events, d.skipped, d.problems, d.rejected) for d, events in results]
    assert whole == cut


def test_one_line_is_enough_even_after_junk():
    decoder = Decoder(Path("t"))
    assert decoder.feed(b"starting\n") == []
    assert (decoder.format, decoder.skipped) == (None, 0)
    [segment] = decoder.feed(meta(3))
    assert (segment.meta.rank, segment.events) == (3, [])
    assert decoder.problems == ["t:1: not a trace record"]


def test_a_cut_last_line_waits_and_is_then_a_skip():
    decoder = Decoder(Path("t"))
    decoder.feed(TRACE[:-9])
    assert decoder.skipped == 0
    decoder.finish()
    assert decoder.problems == ["t:8: not a complete JSON record"]


def test_a_record_after_a_hole_survives_the_cut_one_before_it():
    decoder, events = decode(meta() + beats(1)[:9] + b"\0" * 50 + beats(2))
    assert (len(events), decoder.skipped) == (2, 1)


def test_all_skips_are_counted_and_the_first_few_kept():
    decoder, _ = decode(meta() + b"x\n" * 50)
    assert (decoder.skipped, len(decoder.problems)) == (50, MAX_PROBLEMS)


def test_an_endless_line_is_one_skip_in_bounded_memory():
    decoder = Decoder(Path("t"))
    decoder.feed(meta())
    tracemalloc.start()
    for _ in range(200):
        decoder.feed(b"x" * 100_000)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    [segment] = decoder.feed(b"\n" + beats(1) + b"?\n")
    assert peak < 3 * MAX_LINE_BYTES
    assert len(segment.events) == 1
    assert [problem[:12] for problem in decoder.problems] == ["t:2: the lin", "t:4: not a c"]


def test_cut_gzip_gives_what_it_holds_and_says_so():
    packer = zlib.compressobj(wbits=31)
    decoder, events = decode(packer.compress(TRACE) + packer.flush(zlib.Z_SYNC_FLUSH))
    assert len(events) == 8
    assert decoder.problems == ["t:9: the gzip data is cut short"]


def test_a_gzip_bomb_is_refused():
    decoder, _ = decode(gzip.compress(meta()) + gzip.compress(b"x" * (1 << 20)) * 1000)
    assert "times its size" in decoder.rejected


@pytest.mark.parametrize(
    ("data", "reason"),
    [(b"", "empty"), (b'{"a": 1}\n', "known trace format"), (b"PK\x03\x04abc", "unpack it")],
)
def test_other_files_are_rejected_with_a_reason(data, reason):
    decoder, events = decode(data)
    assert reason in decoder.rejected
    assert (events, decoder.skipped, decoder.feed(TRACE)) == ([], 0, [])


def test_a_large_binary_file_is_rejected_before_its_end():
    decoder = Decoder(Path("t"))
    decoder.feed(random.Random(0).randbytes(2 * decoder_module.MAX_JUNK_BYTES))
    assert "known trace format" in decoder.rejected


@pytest.mark.parametrize("bound", ["MAX_JUNK_BYTES", "MAX_JUNK_LINES"])
def test_a_log_is_recognised_after_any_amount_of_other_text(monkeypatch, bound):
    shown, got = [], []

    class Log(Reader):
        name, preamble = "log", True
        recognises = staticmethod(lambda text: shown.append(text) or b"NCCL INFO" in text)

        def read(self, block, line, count):
            got.append((block, line))

    monkeypatch.setattr(decoder_module, "READERS", (Log,))
    monkeypatch.setattr(decoder_module, bound, 50)
    decoder = Decoder(Path("t"))
    decoder.feed(b"loss 0.5\n" * 5000)
    decoder.feed(b"loss 0.4\nNCCL INFO\n")
    assert (got, decoder.skipped) == ([(b"NCCL INFO\n", 5002)], 0)
    assert len(shown) < 60


def test_a_binary_format_gets_the_bytes_untouched_up_to_the_cap(monkeypatch):
    got = bytearray()

    class Binary(Reader):
        name, binary, whole = "binary", True, True
        recognises = staticmethod(lambda head: head.startswith(b"\x80\x02"))

        def read(self, block, line, count):
            got.extend(block)

    monkeypatch.setattr(decoder_module, "READERS", (Binary,))
    monkeypatch.setattr(decoder_module, "MAX_WHOLE_BYTES", 100)
    data = b"\x80\x02" + b"\0\r\n" * 20
    assert decode(gzip.compress(data), 3)[0].whole
    assert got == data
    assert "read whole" in decode(data * 2)[0].rejected
