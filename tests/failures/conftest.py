from tests.scale.conftest import cleanup, serve, unstarted  # noqa: F401
