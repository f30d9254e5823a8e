from tests.peers.conftest import three  # noqa: F401
