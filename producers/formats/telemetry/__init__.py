"""Line-by-line output of tracers, plugins and exporters."""

from rankwatch.producers.formats.base.format import Reader
from rankwatch.producers.formats.telemetry.dlrover import DlroverReader
from rankwatch.producers.formats.telemetry.inspector import InspectorReader
from rankwatch.producers.formats.telemetry.lttng import LttngReader
from rankwatch.producers.formats.telemetry.metrics import MetricsReader

READERS: tuple[type[Reader], ...] = (LttngReader, DlroverReader, InspectorReader, MetricsReader)
