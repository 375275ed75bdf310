import pytest

from tests.support.kubernetes import ApiServer


@pytest.fixture(scope="session")
def apiserver():
    """One for all tests. Each takes a namespace, and removes what it installs cluster-wide."""
    with ApiServer() as server:
        yield server
