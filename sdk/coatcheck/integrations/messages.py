"""Messages of any size for any broker: a body in, a message that fits out, and back."""

from typing import ClassVar

from coatcheck.client.clients import AsyncClient, Client
from coatcheck.client.transport import run_blocking
from coatcheck.envelope import Envelope
from coatcheck.errors import InvalidRequestError
from coatcheck.integrations import message_holds
from coatcheck.integrations.carrying import DEFAULT_TTL, Body, Carrier, as_body, bytes_of, envelope_in, log
from coatcheck.names import check_consumer, check_hold_prefix
from coatcheck.units import Duration, parse_size, parse_ttl
from coatcheck.values.resolving import DEFAULT_MAX_SIZE

__all__ = ["AsyncPacker", "Packer"]


class _BasePacker:
    _client_kind: ClassVar[type[Client | AsyncClient]]

    def __init__(
        self,
        client: Client | AsyncClient,
        hold: str,
        *,
        limit: int | str = "256KiB",
        ttl: Duration = DEFAULT_TTL,
        release_as: str | None = None,
        max_size: int = DEFAULT_MAX_SIZE,
    ) -> None:
        """`hold` names the queue, as in `nats/orders`. `limit` is the largest message that `pack` gives."""
        self._carrier = Carrier(client, self._client_kind, max_size)
        self._hold, self._limit, self._lifetime = check_hold_prefix(hold), parse_size(limit), parse_ttl(ttl)
        self._consumer = None if release_as is None else check_consumer(release_as)

    async def _pack(self, given: Body | Envelope) -> bytes:
        if self._carrier.passes(body := as_body(given), self._limit):
            return bytes_of(body)
        return (await self._carrier.enclose(body, self._limit, self._lifetime, self._hold, shared=False)).to_json()

    async def _unpack(self, message: Body) -> bytes:
        if (envelope := envelope_in(body := as_body(message))) is None:
            return bytes_of(body)
        return await self._carrier.receive(envelope, self._consumer, self._lifetime)

    async def _release(self, message: Body) -> None:
        if self._consumer is None:
            raise InvalidRequestError("say whose hold to release: pass release_as= to the packer")
        if envelope := envelope_in(body := as_body(message)):
            await message_holds.release(self._carrier.session, envelope, self._consumer)
        elif len(body) > self._limit:
            log.warning("nothing was released: give `release` the message as it came, and not its unpacked body")


class Packer(_BasePacker):
    _client_kind = Client

    def pack(self, body: Body | Envelope) -> bytes:
        """The message to send: the body itself if it fits, and otherwise an envelope."""
        return run_blocking(self._pack(body))

    def unpack(self, message: Body) -> bytes:
        """The body that was packed, verified."""
        return run_blocking(self._unpack(message))

    def release(self, message: Body) -> None:
        """End this consumer's hold, after acknowledging the message. Give the message as it came."""
        run_blocking(self._release(message))


class AsyncPacker(_BasePacker):
    """`Packer`, for an `AsyncClient`."""

    _client_kind = AsyncClient

    pack = _BasePacker._pack
    unpack = _BasePacker._unpack
    release = _BasePacker._release
