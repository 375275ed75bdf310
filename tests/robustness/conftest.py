import logging
import os
import random

import pytest


@pytest.fixture
def rounds(request):
    """`rounds(n)` yields n seeded generators. FUZZ_SCALE multiplies n; FUZZ_SEED picks others."""
    scale, seed = int(os.environ.get("FUZZ_SCALE", "1")), os.environ.get("FUZZ_SEED", "0")

    def generators(count):
        for number in range(count * scale):
            yield random.Random(f"{seed}/{request.node.name}/{number}")

    return generators


class _Reraise(logging.Handler):
    def emit(self, record):
        if record.exc_info:
            raise record.exc_info[1]


@pytest.fixture(autouse=True)
def no_swallowed_exceptions():
    """A live judge logs a job's exception and goes on, which would hide it from these tests."""
    logger, handler = logging.getLogger("rankwatch"), _Reraise()
    logger.addHandler(handler)
    yield
    logger.removeHandler(handler)
