"""A received message's own hold: lengthened on receipt, and released when the broker has dropped the message."""

import logging
import math
import re
from functools import partial

from coatcheck.client import holds
from coatcheck.client.session import Session
from coatcheck.envelope import Envelope
from coatcheck.errors import CoatcheckError, DeniedError
from coatcheck.holding import consumer_hold
from coatcheck.payloads import is_forwarded

log = logging.getLogger("coatcheck.integrations")
_SENT_TO_A_QUEUE = re.compile("sqs/[^/]+/[0-9a-f]{16}")


async def release(session: Session, envelope: Envelope, consumer: str) -> None:
    """After the broker has dropped the message. That succeeded, so a failure here is only logged."""
    try:
        if (send := envelope.payload.hold) and not await _release_sole_hold(session, envelope, send, consumer):
            await holds.release(session, envelope, consumer=consumer)
        if is_forwarded(payload := envelope.payload) and payload.kind != "ref":
            inner = Envelope.parse(payload.content())
            if inner.payload.hold:  # it has consumers of its own
                await holds.release(session, inner, consumer=consumer)
    except CoatcheckError as error:
        log.warning("a finished message was not released, so its hold ends at its ttl: %s", error)


async def _release_sole_hold(session: Session, envelope: Envelope, send: str, consumer: str) -> bool:
    """A message that was sent straight to an SQS queue has one reader, whether or not the sender named it."""
    if _SENT_TO_A_QUEUE.fullmatch(send):
        with session.context(await session.admit(envelope), {}):
            for name in (consumer_hold(send, consumer), send):
                if (await holds.release_holds(session, name=name, missing_ok=True)).released:
                    return True
    return False


async def renew(session: Session, envelope: Envelope, consumer: str | None, lifetime: float) -> None:
    """Lengthen this receiver's hold on a message. A failure is only logged, as the message may still read."""
    if (send := envelope.payload.hold) is None:
        return
    own = consumer and consumer_hold(send, consumer)
    renew = partial(holds.renew_holds, session, ttl="never" if lifetime == math.inf else lifetime, missing_ok=True)
    try:
        with session.context(await session.admit(envelope), {}):
            for name in filter(None, (own, send)):
                if (await renew(name=name)).renewed:
                    return
            if own:  # it may be a duplicate of a message that was released
                await holds.undelete(session, prefix=send if _SENT_TO_A_QUEUE.fullmatch(send) else own)
                return
            for hold in (await holds.list_holds(session, prefix=send)).items:  # it may be any consumer's message
                if hold.released_at is None:
                    await renew(name=hold.name)
    except CoatcheckError as error:
        level = logging.DEBUG if isinstance(error, DeniedError) else logging.WARNING  # a key may only read
        log.log(level, "the hold of a received message was not lengthened: %s", error)
