"""An enclosed task in the worker's main process, which acknowledges it and reports what its child cannot."""

import math
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from billiard.einfo import ExceptionWithTraceback  # type: ignore[import-untyped]
from celery.exceptions import Ignore, Reject
from celery.utils.imports import symbol_by_name
from kombu.transport import virtual

from coatcheck.client.transport import run_blocking
from coatcheck.errors import CoatcheckError
from coatcheck.integrations.carrying import log
from coatcheck.integrations.celery_bodies import TICKET, Bodies
from coatcheck.integrations.celery_releases import Releaser
from coatcheck.integrations.celery_tasks import Postponed, Ticket, kombu, resending

# For a transport that has a visibility timeout under some other name, or may have.
_SHORT_VISIBILITY = 30


def track_requests(task: Any, bodies: Bodies, releaser: Releaser) -> None:
    """Extend the task's `Request` class when a worker starts, as its name may not be importable before."""
    own_start = task.start_strategy

    def start_strategy(*args: Any, **options: Any) -> Any:
        class Request(symbol_by_name(task.Request)):  # type: ignore[misc]
            def __init__(self, message: Any, *args: Any, **options: Any) -> None:
                if not _has_ticket(payload := message.payload):
                    super().__init__(message, *args, **options)
                    return
                if payload[0] is None:  # which only stops workers without coatcheck
                    payload[0] = []
                    options["body"] = kombu.dumps(payload, kombu.registry.type_to_name[message.content_type])[2]
                super().__init__(message, *args, **options)
                with suppress(CoatcheckError):  # a broken ticket fails the task when it starts
                    _Delivery(self, Ticket.of(self.kwargs), bodies, releaser).watch()

        task.Request, task.start_strategy = Request, own_start  # a reconnection starts the strategy again
        return own_start(*args, **options)

    task.start_strategy = start_strategy


class _Delivery:
    """Releases a message's hold once the task has ended and the broker has dropped the message's only copy."""

    def __init__(self, request: Any, ticket: Ticket, bodies: Bodies, releaser: Releaser) -> None:
        self._request, self._ticket, self._bodies, self._releaser = request, ticket, bodies, releaser
        self._hold = None if bodies.read_only or _was_redelivered(request.message) else ticket.hold
        # Later than this, the broker may have queued a copy. Half, as its clock started before ours.
        self._ack_deadline = time.monotonic() + _visibility_timeout(request.message.channel) / 2
        self._acknowledged = self._ended = False
        self._restored: bool | None = None

    def watch(self) -> None:
        """On the instance, as Celery's own subclass of the request overrides `on_success` and does not call up."""
        request, message = self._request, self._request.message
        own_ack, own_revoked = message.ack, request.revoked
        own_success, own_failure, own_timeout = request.on_success, request.on_failure, request.on_timeout

        def ack(*args: Any, **options: Any) -> None:
            own_ack(*args, **options)
            self._acknowledged = time.monotonic() < self._ack_deadline
            self._release_if_done()

        def revoked() -> Any:
            if is_revoked := own_revoked():
                self._end()
            return is_revoked

        def on_success(*args: Any, **options: Any) -> None:
            own_success(*args, **options)  # which passes the task's own exceptions to `on_failure`
            self._end()

        def on_failure(exc_info: Any, send_failed_event: bool = True, return_ok: bool = False) -> None:
            error = exc_info.exception
            error = error.exc if isinstance(error, ExceptionWithTraceback) else error
            # An internal error may have come after the message was postponed.
            if isinstance(error, Postponed) or (exc_info.internal and not isinstance(error, Ignore)):
                self._hold = None
            if return_ok and not isinstance(error, Reject):  # the child has reported it
                own_failure(exc_info, send_failed_event, return_ok)
            else:
                self._with_arguments(lambda: own_failure(exc_info, send_failed_event, return_ok))
            self._end()

        def on_timeout(soft: bool, timeout: float) -> None:
            if soft:
                own_timeout(soft, timeout)
            else:
                self._with_arguments(lambda: own_timeout(soft, timeout))

        message.ack, request.revoked = ack, revoked
        request.on_success, request.on_failure, request.on_timeout = on_success, on_failure, on_timeout

    def _with_arguments(self, report: Callable[[], object]) -> None:
        """Errbacks, failure hooks and the retry of a lost task run here, from the request's own copy of the body."""
        if self._restored is None:
            self._restored = self._restore()
        with self._ticket.tenant_scope(self._bodies.session) if self._restored else resending():
            report()

    def _restore(self) -> bool:
        request = self._request
        try:
            args, kwargs, fields = run_blocking(self._ticket.fetch(self._bodies, request.app))
        except Exception as error:  # the failure must still be reported
            log.error("the arguments of task %s cannot be fetched for its failure handlers: %s", request.id, error)
            self._hold = None
            return False
        request.args[:] = args
        request.kwargs.clear()
        request.kwargs.update(kwargs)
        request._context.update(fields, args=request.args, kwargs=request.kwargs)
        return True

    def _end(self) -> None:
        self._ended = True
        self._release_if_done()

    def _release_if_done(self) -> None:
        if self._acknowledged and self._ended and (hold := self._hold):
            self._hold = None
            self._releaser.release(self._ticket.envelope, hold)


def _has_ticket(payload: Any) -> bool:
    match payload:
        case [_, dict(kwargs), _]:
            return TICKET in kwargs
    return False


def _was_redelivered(message: Any) -> bool:
    """If so, the worker that got it first may still be waiting to run it."""
    info = message.delivery_info
    receipts = info.get("sqs_message", {}).get("Attributes", {}).get("ApproximateReceiveCount", 1)
    return bool(info.get("redelivered")) or int(receipts) > 1


def _visibility_timeout(channel: Any) -> float:
    """AMQP, the one transport that kombu does not emulate, redelivers only what can no longer be acknowledged."""
    default = _SHORT_VISIBILITY if isinstance(channel, virtual.Channel) else math.inf
    return float(getattr(channel, "visibility_timeout", default))
