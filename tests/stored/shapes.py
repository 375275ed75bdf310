"""Every field that a frame may hold, as lines of text. No sample could show them all."""

from msgspec import inspect

from rankwatch.batches import Batch
from rankwatch.streams.detect.job import Job
from rankwatch.streams.join import joiner
from rankwatch.windows import NodeNews, Pulse, Sheet, Totals, Windows

SHAPES = {
    "events.bin": Batch,
    "windows.bin": Windows,
    "sheet.bin": Sheet,
    "pulse.bin": Pulse,
    "nodes.bin": NodeNews,
    "join.bin": joiner._State,
    "detect.bin": dict[str, Job],
}
RECORDS = inspect.StructType | inspect.DataclassType


def fields():
    """A line for each place and each type that it takes, and one for each required field."""
    shapes = {**SHAPES, "packed_operations": Totals}
    return [line for name in shapes for line in _lines(inspect.type_info(shapes[name]), name)]


def breaks(released, current):
    """The lines by which today's code could not read what a release stored."""
    places = {line.split()[0] for line in released}
    demands = [
        line
        for line in set(current) - set(released)
        if line.endswith(" required") and line.split()[0].rpartition("/")[0] in places
    ]
    gone = [line for line in set(released) - set(current) if not line.endswith(" required")]
    return sorted(gone + demands)


def _lines(shape, place):
    if isinstance(shape, inspect.UnionType):
        for member in shape.types:
            yield from _lines(member, place)
    elif isinstance(shape, inspect.LiteralType):
        yield from (f"{place} {value!r}" for value in shape.values)
    elif isinstance(shape, RECORDS):
        place += f"<{shape.tag}>" if getattr(shape, "tag", None) else ""
        yield f"{place} record"
        for index, field in enumerate(shape.fields):
            position = f"{index}:" if getattr(shape, "array_like", False) else ""
            yield from _lines(field.type, f"{place}/{position}{field.encode_name}")
            if field.required:
                yield f"{place}/{position}{field.encode_name} required"
    elif isinstance(shape, inspect.DictType):
        yield from _lines(shape.key_type, f"{place}/key")
        yield from _lines(shape.value_type, f"{place}/*")
    elif isinstance(shape, inspect.TupleType):
        for index, item in enumerate(shape.item_types):
            yield from _lines(item, f"{place}/{index}of{len(shape.item_types)}")
    elif isinstance(shape, inspect.CollectionType):
        yield from _lines(shape.item_type, f"{place}/*")
    else:
        yield f"{place} {type(shape).__name__.removesuffix('Type').lower()}"
