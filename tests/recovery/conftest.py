import pytest

from tests.recovery.rig import PostgresAndS3, SqliteAndDisk


@pytest.fixture
def embedded(serve, tmp_path):
    return SqliteAndDisk(serve, tmp_path)


@pytest.fixture(params=["sqlite+disk", "postgresql+s3"])
def deployment(request, serve, embedded):
    if request.param == "sqlite+disk":
        return embedded
    return PostgresAndS3(serve, *map(request.getfixturevalue, ("postgres", "s3")))
