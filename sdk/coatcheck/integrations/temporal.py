"""A driver for Temporal's external storage."""

import asyncio
import math
from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial

from temporalio.api.common.v1 import Payload
from temporalio.converter import (
    StorageDriver,
    StorageDriverClaim,
    StorageDriverRetrieveContext,
    StorageDriverStoreContext,
    StorageDriverWorkflowInfo,
)

from coatcheck.client.clients import AsyncClient
from coatcheck.control import NO_CONTROL, hold_segment
from coatcheck.envelope import Envelope
from coatcheck.errors import CoatcheckError, InvalidRequestError, NotAnEnvelopeError
from coatcheck.holding import ttl_text
from coatcheck.integrations.carrying import Carrier, log
from coatcheck.names import check_hold_prefix
from coatcheck.payloads import RefPayload
from coatcheck.replies import Released
from coatcheck.units import Duration, parse_ttl
from coatcheck.values.resolving import DEFAULT_MAX_SIZE

_PARALLEL_TRANSFERS = 8

# The hold for what a client stores while it creates or updates a schedule.
schedule_hold: ContextVar[str | None] = ContextVar("coatcheck_schedule_hold", default=None)


@dataclass(frozen=True)
class WorkflowContext(StorageDriverStoreContext):
    """A store by a workflow, with what the plugin knows of who else will read it."""

    holds: tuple[str, ...] = ()
    last_run_hold: str | None = None
    """Keeps a scheduled run's result or failure for the next run, until a newer one replaces it."""


class Driver(StorageDriver):
    def __init__(
        self,
        client: AsyncClient,
        *,
        retention: Duration,
        name: str = "coatcheck",
        prefix: str = "temporal",
        max_size: int = DEFAULT_MAX_SIZE,
    ) -> None:
        """`retention` covers the longest workflow and then its history, or is `never`. Histories record `name`."""
        self._client, self._carrier = client, Carrier(client, AsyncClient, max_size)
        self._lifetime, self._name, self._prefix = parse_ttl(retention), name, check_hold_prefix(prefix)
        self._has_plugin = False

    def name(self) -> str:
        return self._name

    def type(self) -> str:
        return "coatcheck"

    async def store(self, context: StorageDriverStoreContext, payloads: Sequence[Payload]) -> list[StorageDriverClaim]:
        hold, target = self._hold(context), context.target
        holding = self._carrier.holding(self._lifetime, hold)
        holding["hold"] += self._shared_holds(context)
        lasting_hold = schedule_hold.get()
        if isinstance(context, WorkflowContext) and (lasting_hold := context.last_run_hold):
            await self._retire(lasting_hold, past=f"{lasting_hold.rsplit('/', 2)[0]}/past")
        # A schedule, cron or retry starts more runs from a workflow's input, so each read renews its hold.
        is_input = isinstance(target, StorageDriverWorkflowInfo) and target.type and not target.run_id
        renewal = {"hold": hold} if is_input else {}

        async def store(payload: Payload) -> StorageDriverClaim:
            content = payload.SerializeToString(deterministic=True)
            self._carrier.check_size(len(content))
            envelope = await self._client.put(
                content,
                content_type="application/x-protobuf",
                encoding="protobuf",
                schema_hint=Payload.DESCRIPTOR.full_name,
                **holding,
            )
            await self._carrier.keep_for_context(envelope)
            if lasting_hold:
                await self._client.hold(envelope, lasting_hold, ttl="never")
            return StorageDriverClaim({"envelope": envelope.to_json().decode(), **renewal})

        jobs = [partial(store, payload) for payload in payloads]
        return await self._carrier.session.transport.gather(jobs, _PARALLEL_TRANSFERS)

    async def retrieve(
        self, context: StorageDriverRetrieveContext, claims: Sequence[StorageDriverClaim]
    ) -> list[Payload]:
        async def retrieve(claim: StorageDriverClaim) -> Payload:
            if "envelope" not in claim.claim_data:
                raise NotAnEnvelopeError(f"the claim has no envelope: another driver was once named {self._name!r}")
            envelope = Envelope.parse(claim.claim_data["envelope"])
            renewal = self._renew(envelope, claim.claim_data.get("hold"))
            content, _ = await asyncio.gather(self._carrier.open(envelope), renewal)
            return Payload.FromString(content)

        jobs = [partial(retrieve, claim) for claim in claims]
        return await self._carrier.session.transport.gather(jobs, _PARALLEL_TRANSFERS)

    def hold_prefix(self, namespace: str, workflow_id: str | None = None) -> str:
        """The holds of every run of one workflow, or of a whole namespace."""
        whole = f"{self._prefix}/{hold_segment(namespace)}"
        return whole if workflow_id is None else f"{whole}/workflow/{hold_segment(workflow_id)}"

    def schedule_prefix(self, namespace: str, schedule_id: str) -> str:
        """The holds of one schedule."""
        return f"{self.hold_prefix(namespace)}/schedule/{hold_segment(schedule_id)}"

    async def release(self, namespace: str, workflow_id: str) -> Released:
        """Call it once no run with this id will be replayed, queried or reset again."""
        if not workflow_id:
            raise InvalidRequestError("name the workflow to release")
        return await self._client.release_holds(prefix=self.hold_prefix(namespace, workflow_id), missing_ok=True)

    def _hold(self, context: StorageDriverStoreContext) -> str:
        target = context.target
        namespace = _namespace(context)
        if target is None or not target.id:
            return f"{self.hold_prefix(namespace)}/other"
        # Not by run, since a reset starts a new run from an old one's history.
        if isinstance(target, StorageDriverWorkflowInfo):
            return self.hold_prefix(namespace, target.id)
        return f"{self.hold_prefix(namespace)}/activity/{hold_segment(target.id)}"

    def _shared_holds(self, context: StorageDriverStoreContext) -> Sequence[str]:
        """For the other histories that the payload will be in."""
        if isinstance(context, WorkflowContext):
            return context.holds
        target = context.target
        # A child's result names only the parent. With no plugin to name the child, no workflow's release may end it.
        if not self._has_plugin and isinstance(target, StorageDriverWorkflowInfo) and target.run_id and not target.type:
            return [f"{self.hold_prefix(_namespace(context))}/other"]
        return ()

    async def _renew(self, envelope: Envelope, hold: str | None) -> None:
        try:
            if hold and self._lifetime < math.inf:
                await self._client.hold(envelope, hold, ttl=ttl_text(self._lifetime))
        except CoatcheckError as error:  # a key may only read
            log.warning("the hold %s was not renewed: %s", hold, error)

    async def _retire(self, prefix: str, past: str) -> None:
        """End a schedule's holds under `prefix`. Its runs' histories have those payloads, so `past` keeps them."""
        client, cursor = self._client, None
        while True:
            page = await client.list_holds(prefix=prefix, cursor=cursor)
            for hold in page.items:
                if hold.released_at is None:
                    stored = await client.details(hold.digest)
                    reference = RefPayload(kind="ref", digest=hold.digest, size=stored.size)
                    envelope = Envelope.assemble(NO_CONTROL.for_tenant(stored.tenant), {}, reference)
                    await client.hold(envelope, past, ttl=ttl_text(self._lifetime))
                    await client.release(envelope, hold.name)
            if (cursor := page.cursor) is None:
                return


def _namespace(context: StorageDriverStoreContext) -> str:
    return (context.target and context.target.namespace) or context.namespace or "-"
