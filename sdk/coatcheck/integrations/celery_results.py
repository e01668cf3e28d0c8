"""Large results, in a Celery result backend."""

from collections.abc import Iterator
from contextlib import closing, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from kombu.exceptions import EncodeError

from coatcheck.client import holds
from coatcheck.client.transport import run_blocking
from coatcheck.control import hold_segment
from coatcheck.envelope import Envelope
from coatcheck.errors import CoatcheckError, ConfigurationError
from coatcheck.integrations.carrying import Body, log
from coatcheck.integrations.celery_bodies import Bodies, envelopes_in, mentions_coatcheck, run_through_outage
from coatcheck.integrations.celery_expiry import is_backend, result_lifetime

# As `Envelope.to_json` begins. An envelope that a task returns has Celery's spacing, and so is not taken for ours.
_OPENING = '{"coatcheck":"v1"'
_BINARY_OPENING = _OPENING.encode()
_EXTENDED_FIELDS = ("args", "kwargs")


@dataclass(slots=True)
class _Chord:
    """The Redis chord to which a task is returning its part."""

    hold: str
    lifetime: float
    read_enclosed: bool = False


_chord: ContextVar[_Chord | None] = ContextVar("coatcheck_chord", default=None)


def offload_results(backend: Any, bodies: Bodies, ttl: float, retention: float | None, prefix: str) -> Any:
    if is_backend(backend, "DisabledBackend", "RPCBackend") or not backend.persistent:
        return backend
    plain_encode, plain_decode = backend.encode, backend.decode
    if not isinstance(plain_encode({"result": None}), Body):
        raise ConfigurationError(
            f"{type(backend).__name__} is set to store results as objects, and coatcheck needs text or bytes: "
            "use a result_serializer other than bson, and leave elasticsearch_save_meta_as_text on"
        )
    lifetime = 0 if bodies.read_only else result_lifetime(backend, retention)
    results = lifetime, f"{prefix}/results"

    def encode(data: Any) -> Any:
        body, _, values = bodies.serialize(data, plain_encode)
        if bodies.read_only:
            return body
        # On Redis only a chord's part is a list.
        holding = (chord.lifetime, chord.hold) if isinstance(data, list) and (chord := _chord.get()) else results
        if (values or backend.compression or mentions_coatcheck(body)) and (envelopes := envelopes_in(data)):
            bodies.hold(envelopes, *holding)
        if not values and bodies.carrier.passes(body, bodies.budget):
            return body
        envelope = bodies.enclose(body, values, bodies.budget, *holding).to_json()
        return envelope.decode() if isinstance(body, str) else envelope

    def decode(stored: Any) -> Any:
        body = bytes(stored) if isinstance(stored, memoryview | bytearray) else stored
        if not _is_enclosed(body):
            return plain_decode(stored)
        if chord := _chord.get():
            chord.read_enclosed = True
        return run_through_outage(lambda: bodies.open(Envelope.parse(body), plain_decode))

    backend.encode, backend.decode = encode, decode
    if is_backend(backend, "MongoBackend"):
        _enclose_extended_fields(backend)
    if is_backend(backend, "RedisBackend"):
        _keep_failures_apart(backend.result_consumer)
        if not bodies.read_only:
            _hold_chord_parts(backend, bodies, ttl + max(lifetime, backend.chord_expires or 0), f"{prefix}/chords")
    return backend


def _is_enclosed(stored: Any) -> bool:
    if isinstance(stored, bytes):
        return stored.startswith(_BINARY_OPENING)
    return isinstance(stored, str) and stored.startswith(_OPENING)


def _hold_chord_parts(backend: Any, bodies: Bodies, lifetime: float, prefix: str) -> None:
    """Redis keeps a chord's parts for as long as more arrive, so they are held until the chord has been joined."""
    plain_return = backend.on_chord_part_return

    def on_chord_part_return(request: Any, *args: Any, **options: Any) -> Any:
        token = _chord.set(chord := _Chord(f"{prefix}/{hold_segment(str(request.group))}", lifetime))
        try:
            outcome = plain_return(request, *args, **options)
        finally:
            _chord.reset(token)
        # The chord's size is deleted once it has been joined or has failed, and no part is read after that.
        if chord.read_enclosed and not backend.client.exists(backend.get_key_for_group(request.group, ".s")):
            try:
                run_blocking(holds.release_holds(bodies.session, name=chord.hold, missing_ok=True))
            except CoatcheckError as error:
                log.warning("the hold %s was not released, so it ends at its ttl: %s", chord.hold, error)
        return outcome

    backend.on_chord_part_return = on_chord_part_return


def _enclose_extended_fields(backend: Any) -> None:
    """With `result_extended`, MongoDB stores a task's arguments as objects, which do not pass through `encode`."""
    plain_meta, plain_from_decoded = backend._get_result_meta, backend.meta_from_decoded

    def get_result_meta(*args: Any, **options: Any) -> Any:
        meta = plain_meta(*args, **options)
        for name in meta.keys() & _EXTENDED_FIELDS:
            with suppress(EncodeError):  # BSON may take what the serializer does not
                if _is_enclosed(stored := backend.encode(meta[name])):
                    meta[name] = stored
        return meta

    def meta_from_decoded(meta: dict[str, Any]) -> Any:
        meta.update({name: backend.decode(meta[name]) for name in _EXTENDED_FIELDS if _is_enclosed(meta.get(name))})
        return plain_from_decoded(meta)

    backend._get_result_meta, backend.meta_from_decoded = get_result_meta, meta_from_decoded


def _keep_failures_apart(consumer: Any) -> None:
    """On Redis, whoever waits decodes every result that arrives. One that cannot be read fails only its own wait."""
    plain_decode, plain_change = consumer._decode_result, consumer.on_state_change
    plain_wait = consumer._wait_for_pending
    unread = 0

    def decode(stored: Any) -> Any:
        nonlocal unread
        try:
            return plain_decode(stored)
        except CoatcheckError:
            unread += 1
            return None

    def on_state_change(meta: Any, message: Any) -> None:
        if meta is not None:
            plain_change(meta, message)

    def wait(result: Any, **options: Any) -> Iterator[None]:
        checked = unread
        with closing(plain_wait(result, **options)) as turns:
            for _ in turns:
                if checked != unread:
                    checked = unread
                    consumer.on_wait_for_pending(result)  # reads this waiter's own results again
                yield

    consumer._decode_result, consumer.on_state_change, consumer._wait_for_pending = decode, on_state_change, wait
