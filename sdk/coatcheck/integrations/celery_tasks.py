"""Large task messages: enclosed as they are published, and restored just before the task runs."""

import secrets
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from datetime import UTC, datetime
from functools import partial
from typing import Any, NamedTuple

from celery.exceptions import Retry
from celery.utils.time import maybe_make_aware
from kombu import serialization

from coatcheck.client.session import Session
from coatcheck.client.transport import run_blocking
from coatcheck.control import hold_segment
from coatcheck.envelope import Envelope
from coatcheck.errors import CoatcheckError, ConfigurationError, InvalidEnvelopeError, is_outage
from coatcheck.integrations.carrying import Body, log, size_of
from coatcheck.integrations.celery_bodies import TICKET, Bodies, envelopes_in, mentions_coatcheck, run_through_outage
from coatcheck.values.resolving import may_hold_references

_POSTPONEMENT = 5
kombu: Any = serialization  # its functions have no annotations
_resending: ContextVar[bool] = ContextVar("coatcheck_resending", default=False)


class Postponed(Retry):  # type: ignore[misc]
    """The message was published again as it came, so it still needs its hold."""


class Ticket(NamedTuple):
    """What an enclosed task has in place of its arguments."""

    envelope: Envelope
    content_type: str
    encoding: str
    hold: str | None
    """The hold to release once the message is done with, if no other message needs it."""

    @classmethod
    def of(cls, kwargs: dict[str, Any]) -> "Ticket":
        match kwargs[TICKET]:
            case [str(text), str(content_type), str(encoding), *hold]:
                return cls(Envelope.parse(text), content_type, encoding, hold[0] if hold else None)
        raise InvalidEnvelopeError(f"the argument {TICKET} is not an envelope, a content type and an encoding")

    async def fetch(self, bodies: Bodies, app: Any) -> tuple[Any, dict[str, Any], dict[str, Any]]:
        """The task's args, kwargs and request fields."""
        accepted = kombu.prepare_accept_content(app.conf.accept_content)
        loads = partial(kombu.loads, content_type=self.content_type, content_encoding=self.encoding, accept=accepted)
        await bodies.session.admit(self.envelope)
        args, kwargs, workflow = await bodies.open(self.envelope, loads)
        return args, kwargs, {**(workflow or {}), "envelope": self.envelope}

    def tenant_scope(self, session: Session) -> AbstractContextManager[None]:
        tenant = self.envelope.tenant
        return nullcontext() if tenant in (None, session.stated_tenant) else session.context(tenant, {})


@contextmanager
def resending() -> Iterator[None]:
    """Within the block, a task whose argument is a ticket is published as it is."""
    token = _resending.set(True)
    try:
        yield
    finally:
        _resending.reset(token)


class Publisher:
    def __init__(self, bodies: Bodies, lifetime: float, prefix: str) -> None:
        self._bodies, self._lifetime, self._prefix = bodies, lifetime, prefix

    def around(self, send: Callable[..., Any]) -> Callable[..., Any]:
        def send_task_message(producer: Any, name: str, message: Any, *args: Any, **options: Any) -> Any:
            return send(_Producer(producer, message[2], self), name, message, *args, **options)

        return send_task_message

    def serialize(self, body: Any, options: dict[str, Any]) -> tuple[str, str, Body]:
        """Like kombu's `dumps`: the content type, encoding and bytes of what travels."""
        bodies, dumps = self._bodies, partial(kombu.dumps, serializer=options["serializer"])
        kwargs = body["kwargs"] if isinstance(body, dict) else body[1]
        if TICKET in kwargs and _resending.get():
            return _stand_in(kwargs[TICKET], body[2], dumps)
        (content_type, encoding, data), written, values = bodies.serialize(body, dumps)
        if bodies.read_only:
            return content_type, encoding, data
        envelopes = envelopes_in(body) if values or mentions_coatcheck(data) else []
        # A context's tenant must reach the worker, which stores the result for it.
        plain = not (values or envelopes or TICKET in kwargs or bodies.session.ambient.tenant)
        if plain and bodies.carrier.passes(data, bodies.budget):
            return content_type, encoding, data
        if isinstance(body, dict):
            raise ConfigurationError("a task that needs an envelope needs task_protocol = 2")

        # An exchange may copy a message to several queues, and then no one worker can release it.
        exchange = getattr(options["exchange"], "name", options["exchange"])
        hold = f"{self._prefix}/{hold_segment(exchange or options['routing_key'] or None)}/{secrets.token_hex(8)}"
        lifetime = self._lifetime + _delay(options["headers"])
        # The serializer escapes the envelope, which can double it.
        envelope = bodies.enclose(data, values, bodies.budget // 4, lifetime, hold)
        if envelopes:
            bodies.hold(envelopes, lifetime, hold)
        ticket = [envelope.to_json().decode(), content_type, encoding]
        if not exchange and (envelopes or may_hold_references(envelope.payload)):
            ticket.append(hold)
        whole = _stand_in(ticket, written[2], dumps)
        return whole if size_of(whole[2]) <= bodies.budget else _stand_in(ticket, _outline(written[2]), dumps)


class _Producer:
    """Takes over kombu's serializing of one body, so that it happens once, after the signals have seen it."""

    def __init__(self, producer: Any, body: Any, publisher: Publisher) -> None:
        self._producer, self._body, self._publisher = producer, body, publisher
        self._serialized: tuple[str, str, Body] | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._producer, name)

    def publish(self, body: Any, **options: Any) -> Any:
        if body is self._body:  # events come this way too
            self._serialized = self._serialized or self._publisher.serialize(body, options)
            options["content_type"], options["content_encoding"], body = self._serialized
        return self._producer.publish(body, **options)


def restore_before_start(task: Any, bodies: Bodies) -> None:
    """A failure in `before_start` is handled like the task's own. One in a decoder would lose the task."""
    own_hook = task.before_start

    def before_start(task_id: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if TICKET in kwargs and not task.request.is_eager:
            _restore(task, bodies, args, kwargs)
        return own_hook(task_id, args, kwargs)

    task.before_start = before_start
    # The tracer calls the hook only if the task's class has one of its own.
    type(task).before_start = type(task).before_start


def allow_eager_values(task: Any, bodies: Bodies) -> None:
    """With `task_always_eager`, Celery copies the arguments through a serializer, and only pickle takes any value."""

    def apply_async(args: Any = None, kwargs: Any = None, *more: Any, **options: Any) -> Any:
        if task.app.conf.task_always_eager and bodies.values_in((args, kwargs)):
            options["serializer"] = "pickle"
        return type(task).apply_async(task, args, kwargs, *more, **options)

    vars(task).setdefault("apply_async", apply_async)


def leave_tenant(task: Any, **_: Any) -> None:
    if scope := task.request.get("coatcheck_scope"):
        scope.close()


def _stand_in(ticket: Any, workflow: Any, dumps: Callable[[Any], tuple[str, str, Body]]) -> tuple[str, str, Body]:
    # No function can be called with `*None`, so a worker without coatcheck fails the task whatever its parameters.
    return dumps([None, {TICKET: ticket}, workflow])


def _restore(task: Any, bodies: Bodies, args: list[Any], kwargs: dict[str, Any]) -> None:
    ticket = Ticket.of(kwargs)
    fetch = partial(ticket.fetch, bodies, task.app)
    try:
        sent_args, sent_kwargs, fields = run_blocking(fetch())
    except CoatcheckError as error:
        if not is_outage(error):
            raise
        if _postponed(task, ticket.content_type):
            # With a short traceback, as the retry's state must be stored without the service.
            raise Postponed(exc=error, when=_POSTPONEMENT) from None
        sent_args, sent_kwargs, fields = run_through_outage(fetch)
    # In place, as the tracer and the request both have these.
    args[:] = sent_args
    kwargs.clear()
    kwargs.update(sent_kwargs)
    task.request.update(fields, coatcheck_scope=(scope := ExitStack()))
    scope.enter_context(ticket.tenant_scope(bodies.session))


def _postponed(task: Any, content_type: str) -> bool:
    """Publish the message again as it came. Unlike `retry`, this spends none of the task's retries."""
    request = task.request
    # The caller's serializer, as workers drop a message in one that they do not accept.
    serializer = kombu.registry.type_to_name.get(content_type, task.serializer)
    again = task.signature_from_request(countdown=_POSTPONEMENT, serializer=serializer)
    reprs = {"argsrepr": request.get("argsrepr"), "kwargsrepr": request.get("kwargsrepr")}
    try:
        with resending():
            # `apply_async` would check the ticket against the task's signature.
            task.app.send_task(task.name, request.args, request.kwargs, **{**again.options, **reprs})
    except Exception as error:
        log.warning("task %s cannot be put back, so it waits in this worker: %s", request.id, error)
        return False
    return True


def _delay(headers: dict[str, Any]) -> float:
    if not (eta := headers.get("eta")):
        return 0
    due: datetime = maybe_make_aware(datetime.fromisoformat(eta))
    return max((due - datetime.now(UTC)).total_seconds(), 0)


def _outline(workflow: dict[str, Any]) -> dict[str, Any]:
    """What Celery needs to fail a workflow whose task never starts: the errbacks, and the later tasks' ids."""
    return {name: part if name == "errbacks" else _without_arguments(part) for name, part in workflow.items()}


def _without_arguments(node: Any) -> Any:
    if isinstance(node, list | tuple):
        return list(map(_without_arguments, node))
    if not isinstance(node, dict):
        return node
    if "task" in node and "options" in node:
        # A group, chain or chord has its members in its kwargs.
        return {**node, "args": (), "kwargs": _without_arguments(node["kwargs"]) if node.get("subtask_type") else {}}
    return {name: _without_arguments(member) for name, member in node.items()}
