from tests.integrations.conftest import preloaded  # noqa: F401
