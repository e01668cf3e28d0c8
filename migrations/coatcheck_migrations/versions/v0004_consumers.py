"""Which consumer a hold belongs to."""

from alembic import op
from sqlalchemy import Column, Text, text

revision = "0004"
down_revision = "0003"

Name = Text().with_variant(Text(collation="C"), "postgresql")


def upgrade() -> None:
    for name in ("consumer", "all_consumers"):
        op.add_column("coatcheck_holds", Column(name, Name))

    # Until now a consumer's hold was always pipeline/execution/step/item/consumer, and only its name showed that.
    last_segment = "substr(name, length(rtrim(name, replace(name, '/', ''))) + 1)"
    op.execute(
        f"UPDATE coatcheck_holds SET consumer = {last_segment}"
        f" WHERE length(name) - length(replace(name, '/', '')) = 4 AND length({last_segment}) <= 100"
        " AND name NOT LIKE '%/%/%/workflow/%' AND name NOT LIKE '%/%/%/activity/%'"  # Temporal's, with a longer prefix
    )

    of_consumer = "consumer IS NOT NULL"
    awaiting_release = (
        f"{of_consumer} AND released_at IS NULL AND locked_until < expires_at AND expires_at - placed_at >= 604800000"
    )
    for name, columns, condition in (
        ("coatcheck_holds_by_consumer", ["tenant", "consumer", "name", "digest"], text(of_consumer)),
        ("coatcheck_holds_awaiting_release", ["expires_at", "tenant", "consumer"], text(awaiting_release)),
    ):
        op.create_index(name, "coatcheck_holds", columns, sqlite_where=condition, postgresql_where=condition)
    if op.get_bind().dialect.name == "postgresql":  # or it plans as if no hold had a consumer
        op.execute("ANALYZE coatcheck_holds")
