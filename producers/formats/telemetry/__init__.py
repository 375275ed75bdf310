"""Line-by-line output of tracers, plugins and exporters."""

from rankwatch.producers.formats.base import Reader

READERS: tuple[type[Reader], ...] = ()
