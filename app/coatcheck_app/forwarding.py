"""Looking through a message whose body is itself an envelope."""

from coatcheck.envelope import Envelope
from coatcheck.payloads import is_forwarded


def innermost(envelope: Envelope) -> Envelope:
    """The envelope that this one forwards, as far as it is inline. Otherwise itself."""
    while is_forwarded(payload := envelope.payload) and payload.kind != "ref":
        envelope = Envelope.parse(payload.content())
    return envelope
