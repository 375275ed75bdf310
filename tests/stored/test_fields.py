"""Old and new releases meet during an upgrade, so a frame may have more fields, or fewer."""

import gzip

import pytest
from msgspec import inspect

from tests.stored.frames import READERS, VERSIONS, lost, repacked, unpacked
from tests.stored.shapes import RECORDS, SHAPES, breaks, fields


def records(value, shape):
    """Each struct and dataclass in an unpacked frame, with its description."""
    if isinstance(shape, inspect.UnionType):
        for member in shape.types:
            yield from records(value, member)
    elif not isinstance(value, dict | list):
        return
    elif isinstance(shape, RECORDS):
        if getattr(shape, "tag", None) and value[shape.tag_field] != shape.tag:
            return
        yield value, shape
        for place, field in enumerate(shape.fields):
            item = value.get(field.encode_name) if isinstance(value, dict) else value[place]
            yield from records(item, field.type)
    elif isinstance(shape, inspect.DictType):
        for item in value.values():
            yield from records(item, shape.value_type)
    elif isinstance(shape, inspect.TupleType):
        for item, item_shape in zip(value, shape.item_types, strict=True):
            yield from records(item, item_shape)
    elif isinstance(shape, inspect.CollectionType):
        for item in value:
            yield from records(item, shape.item_type)


def opened(name):
    """The newest sample as today's code writes it, and its records."""
    frame = READERS[name]((VERSIONS[-1] / name).read_bytes())
    tree = unpacked(frame)
    return frame, tree, list(records(tree, inspect.type_info(SHAPES[name])))


@pytest.mark.parametrize("name", SHAPES)
def test_a_new_field_in_every_record_is_passed_over(name):
    frame, tree, found = opened(name)
    for record, _ in found:
        if isinstance(record, dict):
            record["from a later release"] = {"any": [1]}
        else:
            record.append({"any": [1]})
    assert tree != unpacked(frame)
    assert unpacked(READERS[name](repacked(frame, tree))) == unpacked(frame)


@pytest.mark.parametrize("name", sorted(SHAPES.keys() - {"nodes.bin", "pulse.bin", "sheet.bin"}))
def test_the_optional_fields_of_any_record_may_be_missing(name):
    kinds = {shape.cls for _, shape in opened(name)[2]}
    assert len(kinds) > 5
    for kind in kinds:
        frame, tree, found = opened(name)
        for record, shape in (pair for pair in found if pair[1].cls is kind):
            if isinstance(record, list):
                del record[sum(field.required for field in shape.fields) :]
                continue
            for field in shape.fields:
                if not field.required:
                    record.pop(field.encode_name, None)
        assert lost(tree, unpacked(READERS[name](repacked(frame, tree)))) == [], kind


@pytest.mark.parametrize("folder", VERSIONS, ids=lambda folder: folder.name)
def test_every_released_field_is_still_read(folder):
    released = gzip.decompress((folder / "fields.txt.gz").read_bytes()).decode().splitlines()
    # A rank's `work` was only a cache.
    assert [line for line in breaks(released, fields()) if "/*/work" not in line] == []


def test_a_renamed_field_and_a_new_required_one_are_breaks():
    released = ["a record", "a/old int", "a/eased int", "a/eased required"]
    current = ["a record", "a/new int", "a/new required", "a/eased int"]
    current += ["a/more record", "a/more/inner int", "a/more/inner required"]
    assert breaks(released, current) == ["a/new required", "a/old int"]
