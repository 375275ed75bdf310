"""The reader of sysfs, while adapters come and go."""

from pathlib import Path

from rankwatch.batches import Origin
from rankwatch.producers.node.feed import Feed
from rankwatch.producers.node.ports import Ports


def test_an_adapter_that_vanishes_in_mid_listing_does_not_end_the_reading(tmp_path, monkeypatch):
    def vanish(*_):
        raise FileNotFoundError

    (state := tmp_path / "mlx5_0/ports/1/state").parent.mkdir(parents=True)
    state.write_text("4: ACTIVE")
    ports = Ports(tmp_path, Origin(node="n1"), feed := Feed())
    ports.read(1)
    with monkeypatch.context() as patch:
        patch.setattr(Path, "glob", vanish)
        ports.read(2)
    state.write_text("1: DOWN")
    ports.read(3)
    [batch] = feed.take()
    assert [fault.code for fault in batch.chunks[0].events] == ["link_down"]
