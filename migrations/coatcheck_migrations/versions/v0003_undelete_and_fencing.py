"""The undelete window, fencing tokens, and the age of holds."""

from alembic import op
from sqlalchemy import BigInteger, Column, Text, text

revision = "0003"
down_revision = "0002"

Name = Text().with_variant(Text(collation="C"), "postgresql")


def upgrade() -> None:
    for name in ("epoch", "pause_reason"):
        op.add_column("coatcheck_stores", Column(name, Name, nullable=False, server_default=""))
    for table, name, default in (
        ("coatcheck_stores", "sweep_clock", "1"),
        ("coatcheck_stores", "horizon", "0"),
        ("coatcheck_stores", "next_horizon", "0"),
        ("coatcheck_stores", "next_horizon_at", "0"),
        ("coatcheck_payloads", "delete_at", "0"),
        ("coatcheck_holds", "placed_at", "0"),
        ("coatcheck_usage", "soft_deleted_payloads", "0"),
        ("coatcheck_usage", "soft_deleted_bytes", "0"),
    ):
        op.add_column(table, Column(name, BigInteger, nullable=False, server_default=default))
    op.create_table(
        "coatcheck_sweep_tokens", Column("store_id", Name, primary_key=True), Column("token", Name, primary_key=True)
    )

    op.drop_index("coatcheck_payloads_by_end")
    for name, column, condition in (
        ("coatcheck_payloads_by_end", "ends_at", text("delete_at = 0")),
        ("coatcheck_soft_deleted_by_end", "ends_at", text("delete_at > 0")),
        ("coatcheck_soft_deleted_by_due", "delete_at", text("delete_at > 0")),
    ):
        op.create_index(
            name, "coatcheck_payloads", ["store_id", column], sqlite_where=condition, postgresql_where=condition
        )

    # The flag meant a restored catalog. From here on it is the operator's switch.
    op.execute(
        "UPDATE coatcheck_stores SET pause_reason = 'foreign' WHERE (SELECT deletion_paused FROM coatcheck_identity)"
    )
    op.execute("UPDATE coatcheck_identity SET deletion_paused = FALSE")
    op.execute(
        "UPDATE coatcheck_holds SET placed_at = coalesce((SELECT created_at FROM coatcheck_payloads AS payload"
        " WHERE payload.tenant = coatcheck_holds.tenant AND payload.digest = coatcheck_holds.digest), 0)"
    )
