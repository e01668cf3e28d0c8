import subprocess
import sys
from contextlib import ExitStack, closing

import pytest
from alembic import command
from alembic.autogenerate import compare_metadata
from alembic.runtime.migration import MigrationContext
from sqlalchemy import inspect

from coatcheck.errors import ConfigurationError
from coatcheck_app.catalog import fences, holds, identity, migrating, schema
from coatcheck_app.catalog.urls import open_database
from coatcheck_app.service.holding import matching
from coatcheck_migrations import VERSION_TABLE

UPGRADE_ON_CUE = """
import sys
from coatcheck_app.catalog import migrating, urls
database = urls.open_database(sys.argv[1])
print("ready", flush=True)
sys.stdin.read()
print(migrating.upgrade(database))
"""


@pytest.fixture
def database(new_catalog):
    with closing(open_database(new_catalog())) as opened:
        yield opened


def execute(database, statement):
    with database.engine.connect() as connection:
        result = connection.exec_driver_sql(statement)
        return result.all() if result.returns_rows else None


def layout(database):
    """With what Alembic's comparison leaves out, such as primary keys and collations."""
    found = inspect(database.engine)
    return {
        table: (
            {each["name"]: (repr(each["type"]), each["nullable"]) for each in found.get_columns(table)},
            found.get_pk_constraint(table)["constrained_columns"],
            [
                index | {"dialect_options": {name: str(value) for name, value in index["dialect_options"].items()}}
                for index in found.get_indexes(table)
            ],
        )
        for table in found.get_table_names()
        if table != VERSION_TABLE
    }


def test_the_migrated_schema_is_the_declared_one(database, new_catalog):
    migrating.upgrade(database)
    with database.engine.connect() as connection:
        context = MigrationContext.configure(connection, opts={"version_table": VERSION_TABLE})
        assert compare_metadata(context, schema.metadata) == []
    with closing(open_database(new_catalog())) as declared:
        schema.metadata.create_all(declared.engine)
        assert layout(database) == layout(declared)


def test_processes_that_migrate_at_once_make_one_catalog(new_catalog):
    program = [sys.executable, "-c", UPGRADE_ON_CUE, url := new_catalog()]
    with ExitStack() as running:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        processes = [running.enter_context(subprocess.Popen(program, **pipes)) for _ in range(3)]
        assert [process.stdout.readline() for process in processes] == ["ready\n"] * 3
        for process in processes:
            process.stdin.close()
        (revision,) = {process.stdout.read().strip() for process in processes}
    with closing(open_database(url)) as database:
        assert execute(database, f"SELECT * FROM {VERSION_TABLE}") == [(revision,)]
        assert execute(database, "SELECT count(*) FROM coatcheck_identity") == [(1,)]


def test_a_migration_that_fails_leaves_nothing_and_can_be_run_again(database, monkeypatch):
    def upgrade_and_fail(*arguments, upgrade=command.upgrade):
        upgrade(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(command, "upgrade", upgrade_and_fail)
        with pytest.raises(KeyboardInterrupt):
            migrating.upgrade(database)
    assert inspect(database.engine).get_table_names() == []
    migrating.upgrade(database)
    assert set(layout(database)) == set(schema.metadata.tables)


def test_a_catalog_from_a_newer_release_is_refused(database):
    migrating.upgrade(database)
    execute(database, f"UPDATE {VERSION_TABLE} SET version_num = '9999'")
    with pytest.raises(ConfigurationError, match="9999, which a newer coatcheck wrote"):
        migrating.upgrade(database)


def test_another_alembic_project_in_the_database_is_left_alone(database):
    execute(database, "CREATE TABLE alembic_version AS SELECT 'theirs' AS version_num")
    assert migrating.upgrade(database) == migrating.upgrade(database)
    assert execute(database, "SELECT * FROM alembic_version") == [("theirs",)]


def test_a_catalog_of_the_first_schema_is_upgraded_with_its_rows(database, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(command, "upgrade", lambda config, _, upgrade=command.upgrade: upgrade(config, "0001"))
        migrating.upgrade(database)
    assert schema.duplicates.name not in layout(database)
    execute(database, "INSERT INTO coatcheck_usage VALUES ('acme', 2, 300)")
    execute(database, "INSERT INTO coatcheck_stores VALUES ('1', 'default', FALSE, 7)")
    execute(database, "UPDATE coatcheck_identity SET deletion_paused = TRUE")
    migrating.upgrade(database)
    assert set(layout(database)) == set(schema.metadata.tables)
    assert execute(database, "SELECT * FROM coatcheck_usage") == [("acme", 2, 300, 0, 0)]
    assert (database.read(fences.pause_reason), database.read(identity.read).deletion_paused) == ("foreign", False)


def test_the_holds_that_the_first_release_placed_for_consumers_are_found_by_consumer(database, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(command, "upgrade", lambda config, _, upgrade=command.upgrade: upgrade(config, "0002"))
        migrating.upgrade(database)
    expected = {
        "ingest/run-42/ocr/page-3/index": "index",
        "-/-/-/é/é é": "é é",
        "kafka/index": None,
        "temporal/default/workflow/index": None,
        "team/temporal/default/workflow/index": None,
        "/records/cache/index": None,
    }
    for name in expected:
        execute(database, f"INSERT INTO coatcheck_holds VALUES ('acme', '{name}', 'd', {2**50}, {2**50}, NULL, 0)")
    migrating.upgrade(database)
    assert dict(execute(database, "SELECT name, consumer FROM coatcheck_holds")) == expected
    found = database.read(lambda session: holds.page(session, "acme", matching(None, None, "index", False), None, 9))
    assert [row.name for row in found] == ["ingest/run-42/ocr/page-3/index"]
