from coatcheck import Envelope
from coatcheck.names import digest_of
from coatcheck.payloads import ENVELOPE_TYPE, FORWARDED


def forwarded(envelope, stored_with=None):
    """What an integration sends for a body that is an envelope: inline, or stored with a client."""
    body, described = envelope.to_json(), {"encoding": "json", "content_type": ENVELOPE_TYPE, "schema_hint": FORWARDED}
    if stored_with:
        return stored_with.put(body, **described)
    payload = {"kind": "text", "digest": digest_of(body), "size": len(body), "data": body.decode(), **described}
    return Envelope.parse({"coatcheck": "v1", "control": {"pipeline": {"tenant": envelope.tenant}}, "payload": payload})
