"""`Client` and `AsyncClient`: the same calls, run by two transports."""

import io
import os
from collections.abc import Callable, Collection, Coroutine, Iterable
from contextlib import AbstractContextManager
from functools import wraps
from typing import Any, Concatenate, NoReturn, ParamSpec, Self, TypeVar, Unpack

from coatcheck.client import administration, downloads, holds, records, uploads, wrapping
from coatcheck.client.connection import Connection
from coatcheck.client.files import blocking_file
from coatcheck.client.parcels import AsyncParcel, Parcel
from coatcheck.client.session import MessageOptions, Session
from coatcheck.client.transport import Transport, run_blocking
from coatcheck.envelope import EnvelopeLike
from coatcheck.values.codecs import Codec, Codecs

P = ParamSpec("P")
T = TypeVar("T")
_Call = Callable[Concatenate[Session, P], Coroutine[Any, Any, T]]


class _BaseClient:
    def __init__(
        self,
        url: str | None = None,
        *,
        key: str | None = None,
        tenant: str | None = None,
        tenants: Collection[str] = (),
        ca_bundle: str | os.PathLike[str] | None = None,
        timeout: float = 60,
        retries: int = 5,
        codecs: Iterable[Codec[Any]] = (),
    ) -> None:
        """Does no I/O. `url`, `key` and `ca_bundle` default to their `COATCHECK_*` variables.

        The client works for `tenant`, or else its key's. It refuses envelopes of any other, unless that is
        in `tenants` (or they are `"*"`). `timeout` is the longest silence, in seconds.
        """
        bundle = os.fspath(ca_bundle) if ca_bundle else os.environ.get("COATCHECK_CA_BUNDLE") or None
        connection = Connection(self._transport(bundle), url, key, timeout, retries)
        self._session = Session(connection, tenant, tenants, Codecs(codecs))

    def context(self, *, tenant: str | None = None, **options: Unpack[MessageOptions]) -> AbstractContextManager[None]:
        """Defaults for this client's calls within a `with` block, in this thread or task."""
        return self._session.context(tenant, options)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(tenant={self._session.stated_tenant!r})"

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError("a client holds an API key, so it is not pickled: make one in the other process")

    @staticmethod
    def _transport(ca_bundle: str | None) -> Transport:
        raise NotImplementedError


def _blocking(call: _Call[P, T]) -> Callable[Concatenate["Client", P], T]:
    @wraps(call)
    def method(self: "Client", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return run_blocking(call(self._session, *args, **kwargs))

    return method


def _awaited(call: _Call[P, T]) -> Callable[Concatenate["AsyncClient", P], Coroutine[Any, Any, T]]:
    @wraps(call)
    async def method(self: "AsyncClient", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await call(self._session, *args, **kwargs)

    return method


class Client(_BaseClient):
    """The blocking client. One serves many threads, and goes on working after a fork."""

    put = _blocking(uploads.put)
    put_many = _blocking(uploads.put_many)
    get = _blocking(downloads.get)
    get_many = _blocking(downloads.get_many)
    download = _blocking(downloads.download)
    references = _blocking(downloads.references)
    wrap = _blocking(wrapping.wrap)
    derive = _blocking(wrapping.derive)
    hold = _blocking(holds.hold)
    release = _blocking(holds.release)
    renew_holds = _blocking(holds.renew_holds)
    release_holds = _blocking(holds.release_holds)
    undelete = _blocking(holds.undelete)
    list_holds = _blocking(holds.list_holds)
    put_record = _blocking(records.put_record)
    get_record = _blocking(records.get_record)
    invalidate_cache = _blocking(records.invalidate_cache)
    details = _blocking(administration.details)
    list_payloads = _blocking(administration.list_payloads)
    usage = _blocking(administration.usage)
    stats = _blocking(administration.stats)
    signed_url = _blocking(administration.signed_url)
    erase = _blocking(administration.erase)
    erase_tenant = _blocking(administration.erase_tenant)
    create_key = _blocking(administration.create_key)
    list_keys = _blocking(administration.list_keys)
    revoke_key = _blocking(administration.revoke_key)

    def open(self, envelope: EnvelopeLike, field: str = "") -> io.BufferedReader:
        """A seekable file. The service checks every range; SHA-256 is checked when it is read through."""
        return blocking_file(run_blocking(downloads.open_file(self._session, envelope, field)))

    def unwrap(self, message: EnvelopeLike) -> Parcel:
        """Read an envelope, without I/O. The parcel fetches its value on demand."""
        return Parcel(message, self._session)

    def close(self) -> None:
        run_blocking(self._session.transport.close())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @staticmethod
    def _transport(ca_bundle: str | None) -> Transport:
        from coatcheck.client.urllib3_transport import Urllib3Transport

        return Urllib3Transport(ca_bundle)


class AsyncClient(_BaseClient):
    """The asyncio client. Close it, or use it in `async with`."""

    put = _awaited(uploads.put)
    put_many = _awaited(uploads.put_many)
    get = _awaited(downloads.get)
    get_many = _awaited(downloads.get_many)
    download = _awaited(downloads.download)
    references = _awaited(downloads.references)
    wrap = _awaited(wrapping.wrap)
    derive = _awaited(wrapping.derive)
    hold = _awaited(holds.hold)
    release = _awaited(holds.release)
    renew_holds = _awaited(holds.renew_holds)
    release_holds = _awaited(holds.release_holds)
    undelete = _awaited(holds.undelete)
    list_holds = _awaited(holds.list_holds)
    put_record = _awaited(records.put_record)
    get_record = _awaited(records.get_record)
    invalidate_cache = _awaited(records.invalidate_cache)
    details = _awaited(administration.details)
    list_payloads = _awaited(administration.list_payloads)
    usage = _awaited(administration.usage)
    stats = _awaited(administration.stats)
    signed_url = _awaited(administration.signed_url)
    erase = _awaited(administration.erase)
    erase_tenant = _awaited(administration.erase_tenant)
    create_key = _awaited(administration.create_key)
    list_keys = _awaited(administration.list_keys)
    revoke_key = _awaited(administration.revoke_key)
    open = _awaited(downloads.open_file)

    def unwrap(self, message: EnvelopeLike) -> AsyncParcel:
        """Read an envelope, without I/O. The parcel fetches its value on demand."""
        return AsyncParcel(message, self._session)

    async def close(self) -> None:
        await self._session.transport.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    @staticmethod
    def _transport(ca_bundle: str | None) -> Transport:
        from coatcheck.client.aiohttp_transport import AiohttpTransport

        return AiohttpTransport(ca_bundle)
