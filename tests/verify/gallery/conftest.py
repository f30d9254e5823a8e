import pytest

from tests.harness.preloaded import Preloaded


@pytest.fixture(scope="package")
def preloaded():
    yield (server := Preloaded())
    server.close()
