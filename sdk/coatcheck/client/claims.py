"""`Claim[T]`: a field of a model that is fetched only when asked for."""

import copy
from collections.abc import Callable, Iterator
from functools import reduce
from itertools import accumulate, takewhile
from types import NoneType
from typing import TYPE_CHECKING, Any, Generic, TypeVar, cast, get_args, get_origin

from pydantic import GetCoreSchemaHandler
from pydantic_core import core_schema

from coatcheck import pointers
from coatcheck.client.downloads import resolver_for
from coatcheck.client.session import Session
from coatcheck.client.transport import run_blocking
from coatcheck.control import NO_CONTROL
from coatcheck.envelope import Envelope, Intact
from coatcheck.errors import CoatcheckError, InvalidEnvelopeError, UnsupportedValueError
from coatcheck.payloads import Payload
from coatcheck.pointers import Tokens
from coatcheck.values.annotations import alternatives, expected_within
from coatcheck.values.codecs import is_protobuf
from coatcheck.values.content_types import missing_codec
from coatcheck.values.models import validate
from coatcheck.values.resolving import DEFAULT_MAX_SIZE, Reading

if TYPE_CHECKING:
    from coatcheck.client.clients import AsyncClient, Client

T = TypeVar("T")


class Claim(Generic[T]):
    """In a model, give it a `T`, an envelope or another claim. Forwarding it moves no bytes."""

    def __init__(self, source: Envelope | Intact, kind: Any = Any, session: Session | None = None) -> None:
        if not isinstance(source, Envelope | Intact):
            raise TypeError(f"Claim takes an Envelope, not a {type(source).__name__}; for a value, use Claim.of")
        self._source, self._kind, self._session = source, kind, session

    @classmethod
    def of(cls, value: T) -> "Claim[T]":
        """A claim on a value that is at hand. `wrap` treats it as that value."""
        return cls(Intact(value))

    @property
    def envelope(self) -> Envelope | None:
        """What is claimed, for `open` or `download`. None if the value is at hand."""
        return self._source if isinstance(self._source, Envelope) else None

    def get(self, client: "Client | None" = None, *, max_size: int = DEFAULT_MAX_SIZE) -> T:
        """Fetch the value, with `client`, or the one that unwrapped it, or a default one."""
        session = client._session if client else self._session
        if session is not None and not session.transport.blocking and self.envelope:
            raise TypeError("this claim came from an AsyncClient: await its aget()")
        return run_blocking(self._fetch(session, max_size))

    async def aget(self, client: "AsyncClient | None" = None, *, max_size: int = DEFAULT_MAX_SIZE) -> T:
        """`get`, for asyncio."""
        session = client._session if client else self._session
        if session is None or session.transport.blocking:
            import asyncio

            return await asyncio.to_thread(lambda: run_blocking(self._fetch(session, max_size)))
        return await self._fetch(session, max_size)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Claim) and self._source == other._source

    def __repr__(self) -> str:
        source = self._source
        return (
            f"Claim({source.payload.digest or 'inline'})"
            if isinstance(source, Envelope)
            else f"Claim.of({source.value!r})"
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> "Claim[T]":
        return Claim(copy.deepcopy(self._source, memo), self._kind, self._session)

    def __copy__(self) -> "Claim[T]":
        return Claim(self._source, self._kind, self._session)

    def __reduce__(self) -> tuple[Any, ...]:
        return Claim, (self._source, self._kind)  # without the client and its key

    def _carried(self) -> Envelope | Intact:
        return self._source

    async def _fetch(self, session: Session | None, max_size: int) -> T:
        if isinstance(self._source, Intact):
            return cast(T, self._source.value)
        return cast(T, await read_value(session or default_session(), self._source, (), self._kind, max_size))

    @classmethod
    def __get_pydantic_core_schema__(cls, annotation: Any, handler: GetCoreSchemaHandler) -> core_schema.CoreSchema:
        (kind,) = get_args(annotation) or (Any,)
        inner = handler.generate_schema(kind)

        def check(given: Any, check_value: Any, info: core_schema.ValidationInfo) -> "Claim[Any]":
            if info.mode == "json" and isinstance(given, dict) and "coatcheck" in given:
                given = Envelope.parse(given)  # as `model_dump_json` wrote it
            session = given._session if hasattr(type(given), "_carried") else None
            source = given._carried() if hasattr(type(given), "_carried") else given
            if isinstance(source, Envelope):
                return Claim(source, kind, session)
            return Claim.of(check_value(source.value if isinstance(source, Intact) else source))

        def dump(claim: Any, dump_value: Any, info: core_schema.SerializationInfo) -> Any:
            source = (
                claim._source if isinstance(claim, Claim) else claim if isinstance(claim, Envelope) else Intact(claim)
            )
            if isinstance(source, Intact):
                return dump_value(source.value)
            return source.to_dict() if info.mode_is_json() else Claim(source, kind)

        serialization = core_schema.wrap_serializer_function_ser_schema(dump, schema=inner, info_arg=True)
        return core_schema.with_info_wrap_validator_function(check, inner, serialization=serialization)


async def read_value(session: Session, envelope: Envelope, tokens: Tokens, kind: Any, max_size: int) -> Any:
    session.screen(envelope.tenant)
    resolver = resolver_for(session, envelope, max_size)
    payload = await resolver.narrow(envelope.payload, tokens) if tokens else envelope.payload
    value = await resolver.value(payload, _TypedReading(session, envelope, tokens, kind))
    return value if kind is Any else validate(kind, value)


def default_session() -> Session:
    from coatcheck.client.clients import Client

    return Client()._session


def _decoded(decode: Callable[[bytes], Any], content: bytes, payload: Payload) -> Any:
    try:
        return decode(content)
    except (CoatcheckError, MemoryError):
        raise
    except Exception as error:  # each codec and protobuf has its own kinds
        raise InvalidEnvelopeError(
            f"{payload.digest} cannot be decoded as {payload.content_type}: {type(error).__name__}"
        ) from error


class _TypedReading(Reading):
    """Leaves unfetched what the wanted type has as a `Claim` or an `Envelope`."""

    def __init__(self, session: Session, envelope: Envelope, at: Tokens, kind: Any) -> None:
        self._session, self._envelope, self._at = session, envelope, at
        self._root = [] if kind is Any else list(alternatives(kind))

    def lazy_root(self, path: Tokens) -> Tokens | None:
        for length, expected in enumerate(self._expected_along(path)):
            # A whole value that is wanted as an envelope is a nested one.
            if any((get_origin(each) or each) is Claim or (each is Envelope and length) for each in expected):
                return path[:length]
        return None

    def claim(self, payload: Payload, path: Tokens) -> Any:
        if payload.kind == "json" and payload.data is None and NoneType in self._expected_at(path):
            return None
        tenant = self._envelope.tenant
        held = payload.model_copy(update={"hold": self._envelope.payload.hold})
        control = NO_CONTROL.for_tenant(tenant) if tenant else NO_CONTROL
        if payload is self._envelope.payload:  # a claim on a failed result is still a failure
            control = control.model_copy(update={"outcome": self._envelope.control.outcome})
        envelope = Envelope.assemble(control, {}, held)
        return envelope if Envelope in self._expected_at(path) else Claim(envelope, Any, self._session)

    def envelope(self, document: Any) -> Envelope:
        return Envelope.parse(document)

    def needs_binary(self, path: Tokens) -> bool:
        return True

    def binary(self, content: bytes, payload: Payload, path: Tokens) -> Any:
        expected = self._expected_at(path)
        codec = self._session.codecs.for_content_type(payload.content_type)
        if codec and [each for each in expected if each is not NoneType] != [bytes]:
            return _decoded(codec.decode, content, payload)
        messages = list(filter(is_protobuf, expected))
        for message in messages:
            if payload.encoding != "protobuf" or payload.schema_hint in (None, message.DESCRIPTOR.full_name):
                return _decoded(message.FromString, content, payload)
        if messages:
            raise InvalidEnvelopeError(
                f"the payload is a {payload.schema_hint}, not a {messages[0].DESCRIPTOR.full_name}"
            )
        if payload.encoding == "bytes" and bytes not in expected and (needed := missing_codec(payload.content_type)):
            pointer = pointers.join(self._at + path)
            ask = f"field({pointer!r:.200}, bytes)" if pointer else "value(bytes)"
            raise UnsupportedValueError(
                f"{f'{pointer!r:.200}' if pointer else 'the value'} is {payload.content_type}, and this client has no "
                f"codec for it: add {needed} to Client(codecs=[...]), or ask for the bytes with {ask}",
                path=pointer,
                content_type=payload.content_type,
            )
        return content

    def _expected_at(self, path: Tokens) -> list[Any]:
        return reduce(expected_within, path, self._root)

    def _expected_along(self, path: Tokens) -> Iterator[list[Any]]:
        return takewhile(bool, accumulate(path, expected_within, initial=self._root))
