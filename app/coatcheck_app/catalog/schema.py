"""The catalog's tables. Times are milliseconds since 1970, by the catalog's clock."""

from sqlalchemy import BigInteger, Boolean, Column, Index, LargeBinary, MetaData, Table, Text, text

NEVER = 2**62

# Prefix scans and paging need byte order, whatever the database's locale.
Name = Text().with_variant(Text(collation="C"), "postgresql")

metadata = MetaData()

identity = Table(
    "coatcheck_identity",
    metadata,
    Column("id", Name, primary_key=True),
    Column("signing_key", LargeBinary, nullable=False),
    Column("clock_offset", BigInteger, nullable=False),  # only tests move it
    Column("deletion_paused", Boolean, nullable=False),  # by an operator
    Column("retired", Boolean, nullable=False),  # copied to another database
)

stores = Table(
    "coatcheck_stores",
    metadata,
    Column("id", Name, primary_key=True),
    Column("name", Name, nullable=False),
    Column("volatile", Boolean, nullable=False),
    Column("sweep_counter", BigInteger, nullable=False),  # dates a marker that has no token yet
    Column("epoch", Name, nullable=False, server_default=""),  # new with each accepted restore
    Column("pause_reason", Name, nullable=False, server_default=""),
    Column("sweep_clock", BigInteger, nullable=False, server_default="1"),  # how long sweepers have run
    Column("horizon", BigInteger, nullable=False, server_default="0"),
    Column("next_horizon", BigInteger, nullable=False, server_default="0"),
    Column("next_horizon_at", BigInteger, nullable=False, server_default="0"),  # by the sweep clock
)

# The latest tokens that this catalog made for each store's marker.
sweep_tokens = Table(
    "coatcheck_sweep_tokens",
    metadata,
    Column("store_id", Name, primary_key=True),
    Column("token", Name, primary_key=True),
)

# A row names the payload's one blob. Without a blob it is the tombstone.
payloads = Table(
    "coatcheck_payloads",
    metadata,
    Column("tenant", Name, primary_key=True),
    Column("digest", Name, primary_key=True),
    Column("size", BigInteger, nullable=False),
    Column("created_at", BigInteger, nullable=False),
    Column("ttl_ends_at", BigInteger, nullable=False),  # the TTL hold, or 0
    Column("ends_at", BigInteger, nullable=False),  # the latest end of any hold
    Column("end_reason", Name, nullable=False),
    Column("last_hold", Name),
    Column("store_id", Name),
    Column("blob_key", Name),
    Column("data_key_id", Name),
    Column("stored_size", BigInteger),
    Column("frames", LargeBinary),
    Column("delete_at", BigInteger, nullable=False, server_default="0"),  # by the sweep clock, once soft-deleted
)
# Literal, as a planner uses a partial index only if it can see the condition.
SOFT_DELETED, NOT_SOFT_DELETED = text("delete_at > 0"), text("delete_at = 0")
for name, column, condition in (
    ("coatcheck_payloads_by_end", payloads.c.ends_at, NOT_SOFT_DELETED),
    ("coatcheck_soft_deleted_by_end", payloads.c.ends_at, SOFT_DELETED),
    ("coatcheck_soft_deleted_by_due", payloads.c.delete_at, SOFT_DELETED),
):
    Index(name, payloads.c.store_id, column, sqlite_where=condition, postgresql_where=condition)
Index("coatcheck_payloads_by_blob", payloads.c.store_id, payloads.c.blob_key)

holds = Table(
    "coatcheck_holds",
    metadata,
    Column("tenant", Name, primary_key=True),
    Column("name", Name, primary_key=True),
    Column("digest", Name, primary_key=True),
    Column("expires_at", BigInteger, nullable=False),  # as granted
    Column("ends_at", BigInteger, nullable=False),  # earlier, once released
    Column("released_at", BigInteger),
    Column("locked_until", BigInteger, nullable=False),
    Column("placed_at", BigInteger, nullable=False, server_default="0"),
    Column("consumer", Name),  # the name's last segment, if it is a consumer's hold
    Column("all_consumers", Name),  # of its message, between slashes: they stay known when their own holds are purged
    Index("coatcheck_holds_by_payload", "tenant", "digest", "ends_at"),
    Index("coatcheck_holds_by_end", "ends_at"),
)
_OF_CONSUMER = text("consumer IS NOT NULL")
# A hold that is locked, or that lasts under a week in all, may be meant to run out.
AWAITING_RELEASE = text(
    f"{_OF_CONSUMER} AND released_at IS NULL AND locked_until < expires_at AND expires_at - placed_at >= 604800000"
)
for name, columns, condition in (
    ("coatcheck_holds_by_consumer", ("tenant", "consumer", "name", "digest"), _OF_CONSUMER),
    ("coatcheck_holds_awaiting_release", ("expires_at", "tenant", "consumer"), AWAITING_RELEASE),
):
    Index(name, *(holds.c[each] for each in columns), sqlite_where=condition, postgresql_where=condition)

# Every key that may have bytes under it and is no payload's blob.
loose_keys = Table(
    "coatcheck_loose_keys",
    metadata,
    Column("key", Name, primary_key=True),
    Column("store_id", Name, nullable=False),
    Column("state", Name, nullable=False),
    Column("due_at", BigInteger, nullable=False),
    Index("coatcheck_loose_keys_by_due", "store_id", "due_at"),
)

records = Table(
    "coatcheck_records",
    metadata,
    Column("tenant", Name, primary_key=True),
    Column("kind", Name, primary_key=True),
    Column("key", Name, primary_key=True),
    Column("digest", Name, nullable=False),
    Column("hold_name", Name, nullable=False),
    Column("hold_count", BigInteger, nullable=False),  # the payloads that it was placed on
    Column("pipeline_id", Name),
    Column("pipeline_version", Name),
    Column("created_at", BigInteger, nullable=False),
    Column("expires_at", BigInteger, nullable=False),
    Index("coatcheck_records_by_expiry", "expires_at"),
    Index("coatcheck_records_by_version", "tenant", "kind", "pipeline_version"),
)

usage = Table(
    "coatcheck_usage",
    metadata,
    Column("tenant", Name, primary_key=True),
    Column("payloads", BigInteger, nullable=False),
    Column("bytes", BigInteger, nullable=False),
    Column("soft_deleted_payloads", BigInteger, nullable=False, server_default="0"),
    Column("soft_deleted_bytes", BigInteger, nullable=False, server_default="0"),
)

# Check-ins of bytes that the tenant already held. Apart from `usage`, so that they and new payloads share no lock.
duplicates = Table(
    "coatcheck_duplicates",
    metadata,
    Column("tenant", Name, primary_key=True),
    Column("check_ins", BigInteger, nullable=False),
    Column("bytes", BigInteger, nullable=False),
)

api_keys = Table(
    "coatcheck_api_keys",
    metadata,
    Column("id", Name, primary_key=True),
    Column("secret_hash", Name, nullable=False),
    Column("name", Text),
    Column("tenants", Text, nullable=False),  # a JSON list
    Column("scopes", Text, nullable=False),  # a JSON list
    Column("default_tenant", Name),
    Column("created_at", BigInteger, nullable=False),
    Column("revoked_at", BigInteger),
    Index("coatcheck_api_keys_by_secret", "secret_hash", unique=True),
)

data_keys = Table(
    "coatcheck_data_keys",
    metadata,
    Column("id", Name, primary_key=True),
    Column("tenant", Name, nullable=False),
    Column("master_key_id", Name, nullable=False),
    Column("wrapped", LargeBinary, nullable=False),
    Index("coatcheck_data_keys_by_tenant", "tenant", unique=True),
)
