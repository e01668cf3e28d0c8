"""What the service's JSON calls answer. An `expires_at` of None means never."""

from datetime import datetime
from typing import Annotated, Generic, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field

from coatcheck.envelope import Envelope

Scope = Literal["read", "write", "admin"]
GoneReason = Literal["expired", "released", "erased", "evicted", "deleted"]
RecordKind = Literal["cache", "append-only", "output"]
Horizon = Literal["hour", "day", "week", "month", "later", "never"]
Age = Literal["day", "week", "month", "year", "older"]
T = TypeVar("T")


class Reply(BaseModel):
    """Ignores members that it does not know, so an older client reads a newer service."""

    model_config = ConfigDict(frozen=True, defer_build=True)


class Page(Reply, Generic[T]):
    items: list[T]
    cursor: str | None = Field(description="Pass it back for the next page. Null on the last.")


class Hold(Reply):
    name: str
    digest: str
    consumer: str | None = Field(None, description="Whose hold it is, if it is a consumer's.")
    expires_at: datetime | None
    released_at: datetime | None
    locked_until: datetime | None


class Tombstone(Reply):
    gone_at: datetime
    reason: GoneReason
    last_hold: str | None = Field(description="The named hold that ended last, if one did.")
    undelete_until: datetime | None = Field(description="It can be undeleted until then. Null if its bytes are gone.")


class PayloadSummary(Reply):
    digest: str
    size: int
    created_at: datetime
    expires_at: datetime | None


class PayloadDetails(PayloadSummary):
    tenant: str
    store: str | None
    stored_size: int | None = Field(description="The blob's bytes, after compression and encryption.")
    ttl_expires_at: datetime | None = Field(description="When the TTL hold ends. Null if there is none.")
    holds: list[Hold] = Field(description="The first 100 live named holds.")
    more_holds: bool
    tombstone: Tombstone | None


class Held(Reply):
    payloads: int
    expires_at: datetime | None = Field(description="When the first of them goes, unless it is held again.")


_IfAny = Annotated[str | None, Field(exclude_if=lambda value: value is None)]


class Change(Reply):
    """The outcome of a call that may change many things. Its other members are counts."""

    cursor: _IfAny = Field(default=None, description="Only with `limit`, if there is more to do: call again with it.")
    warning: _IfAny = Field(default=None, description="Only if a name in the call matched nothing. It says which.")


class Renewed(Change):
    renewed: int


class Released(Change):
    released: int
    locked: int = Field(description="Holds that matched and stay, because they are locked.")


class Undeleted(Change):
    undeleted: int = Field(description="Payloads that came back, or got back a hold.")


class Erased(Change):
    erased: int
    locked: int = Field(description="Payloads that stay, under a locked hold.")
    pending: int = Field(0, description="Of the erased, those whose bytes wait for a store, or for a pause to end.")


class Record(Reply):
    kind: RecordKind
    key: str
    pipeline_id: str | None
    pipeline_version: str | None
    created_at: datetime
    expires_at: datetime
    written: bool = Field(description="Whether these are the envelopes that this call gave.")
    envelopes: list[Envelope]


class Invalidated(Change):
    invalidated: int


class SignedUrl(Reply):
    url: str = Field(repr=False)
    expires_at: datetime


class Usage(Reply):
    tenant: str
    payloads: int
    bytes: int
    quota: int | None


class Amount(Reply):
    payloads: int
    bytes: int


class Stored(Amount):
    stored_bytes: int = Field(description="What the blobs take, after compression and encryption.")


class StoreStats(Stored):
    store: str


class Totals(Stored):
    stores: list[StoreStats]
    undelete_window: Stored = Field(description="What has ended and can be undeleted. No other figure includes it.")
    duplicates: int = Field(description="Check-ins, so far, of bytes that the tenant already held.")
    saved_by_deduplication: int = Field(description="The bytes of those check-ins.")
    saved_by_compression: int = Field(description="Bytes, of the payloads that are stored now.")


class TenantStats(Totals):
    tenant: str
    quota: int | None


class Expiring(Amount):
    within: Horizon = Field(description="Each payload counts once, under the first that fits. A month is 31 days.")


class EndlessHolds(Reply):
    tenant: str
    prefix: str = Field(description="The first segment of their names.")
    age: Age = Field(description="They were placed within the last day, week, month or year, or before.")
    holds: int


class ExpiringConsumer(Reply):
    tenant: str
    consumer: str
    holds: int
    expires_at: datetime = Field(description="When the first of them ends.")


class Stats(Totals):
    at: datetime
    tenants: list[TenantStats]
    expiring: list[Expiring]
    backlog: Amount = Field(description="What nothing holds, and is not yet swept. The totals include it.")
    endless_holds: list[EndlessHolds] = Field(description="Holds with no end: the 100 oldest groups.")
    endless_hold_count: int
    expiring_consumers: list[ExpiringConsumer] = Field(
        [], description="Consumers with unreleased holds that end within 5 days: the 100 most urgent."
    )
    deletion_paused: bool
    pause_reason: str | None = Field(description="Why deletion is paused, and what to do.")


class KeyInfo(Reply):
    id: str
    name: str | None
    tenants: list[str]
    scopes: list[Scope]
    default_tenant: str | None = Field(description="The tenant of a call that names none.")
    created_at: datetime
    revoked_at: datetime | None


class NewKey(KeyInfo):
    key: str = Field(repr=False, description="Shown this once.")
