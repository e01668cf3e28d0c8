import json
import os
import re

import pytest

from coatcheck import Envelope
from coatcheck_app.console.previews import Previewer
from tests.app.console.visitor import Visitor, text_of
from tests.app.forwarded import forwarded
from tests.support.inspecting import DAY, GRACE, blob_file, flip_byte


def verdict(visitor, envelope):
    return text_of(visitor.look_up(envelope), "h1")


def test_the_verdict_follows_a_payload_from_held_to_gone(service, cc, visitor):
    envelope = cc.put(b"x" * 2048, hold=["run/a", "run/b"], ttl="10d")
    assert verdict(visitor, envelope) == "Held 2.0 KiB, kept for 10 days by run/a. It has 1 other hold."
    cc.release(envelope, "run/a")
    assert verdict(visitor, envelope).startswith("Held 2.0 KiB, kept for 10 days by run/b")
    service.advance(60)
    cc.release(envelope, "run/b")
    assert verdict(visitor, envelope).startswith("Released 2.0 KiB, let go by run/b. It goes in 1")
    service.advance(GRACE + 3 * 3600)
    assert verdict(visitor, envelope) == "Gone It was released, and went 3 hours ago. The last hold was run/b."


def test_the_verdict_tells_expired_erased_unknown_and_inline_apart(service, cc, key):
    expired, erased = cc.put(b"expired", ttl="1d"), cc.put(b"erased")
    unknown = Envelope.parse(erased.to_json().replace(erased.payload.digest.encode(), b"sha256:" + b"0" * 64))
    cc.erase(erased)
    service.advance(4 * DAY)
    visitor = Visitor(service.url, key.key)
    assert verdict(visitor, expired) == "Gone Its last hold expired 3 days ago."
    assert verdict(visitor, erased) == "Gone An admin erased it 4 days ago."
    assert verdict(visitor, unknown).startswith("Unknown ")
    assert verdict(visitor, cc.wrap({"small": True})).startswith("Inline ")


def test_a_forwarded_envelope_shows_the_payload_that_it_names(cc, visitor):
    message = forwarded(cc.put(b"x" * 2048, content_type="application/pdf", hold="run/a", ttl="10d"))
    assert verdict(visitor, message) == "Held 2.0 KiB, kept for 10 days by run/a."
    assert "application/pdf" in text_of(visitor.look_up(message))
    cc.erase(message)
    assert verdict(visitor, message).startswith("Gone An admin erased it")


def test_the_overview_names_a_consumer_whose_holds_will_soon_end(service, cc, key):
    cc.put(b"x", consumers=["index"], control={"item": {"id": "1"}})
    service.advance(27 * DAY)
    shown = text_of(Visitor(service.url, key.key).get("/overview"))
    assert re.search("Consumer index .* has 1 unreleased hold .* in 3 days", shown)


def test_a_damaged_payload_is_called_unreadable_and_still_shows_its_holds(service, cc, visitor):
    envelope = cc.put(os.urandom(5000), hold="run/kept")
    flip_byte(blob_file(service, envelope), 7)
    reply = visitor.look_up(envelope)
    assert re.match("Unreadable .* is damaged", text_of(reply, "h1"))
    assert "run/kept" in text_of(reply, "table")


def test_of_many_fields_few_are_shown_and_the_lost_one_comes_first(cc, visitor):
    value = {f"f{n:02}": os.urandom(300) for n in range(30)}
    envelope = cc.wrap(value, offload=[f"/{name}" for name in value])
    cc.erase(envelope.payload.fields["/f29"].digest)
    reply = visitor.look_up(envelope)
    assert text_of(reply, "h1").startswith("Gone 1 of 30 stored payloads cannot be read. /f29: An admin erased it")
    assert reply.data.count(b'class="card part"') == 20
    assert re.findall(rb"Field <code>(.*?)<", reply.data)[0] == b"/f29"


def test_a_reference_inside_a_stored_payload_counts_towards_the_verdict(cc, visitor):
    inner = cc.put(b"innermost")
    envelope = cc.wrap([inner] * 30, budget=2048)  # too many fields to list, so the list is stored
    assert inner.payload.digest.encode() not in envelope.to_json()
    cc.erase(inner)
    assert "A nested one: An admin erased it" in verdict(visitor, envelope)


def test_a_records_hold_is_shown_with_no_buttons(cc, visitor):
    envelope = cc.put(b"a result", ttl="1h")
    cc.put_record("output", "run-1/step", [envelope])
    reply = visitor.look_up(envelope)
    assert " by /records/output/" in text_of(reply, "h1")
    assert re.findall(rb'aria-label="((?:Extend|Release) .*?)"', reply.data) == [b"Extend the TTL hold"]


def test_a_digest_is_taken_with_or_without_its_prefix(cc, visitor):
    digest = cc.put(b"by digest").payload.digest
    for pasted in (digest, f' "{digest.upper()}"\r\n', digest.removeprefix("sha256:")):
        assert text_of(visitor.post("/look-up", {"message": pasted}), "pre") == "by digest"


@pytest.mark.parametrize(
    "pasted", ["hello", "sha256:abc", '{"coatcheck": "v1"', '{"coatcheck": "\\ud800"}', "[" * 5000]
)
def test_what_is_no_message_is_refused_and_kept_for_mending(visitor, pasted):
    reply = visitor.post("/look-up", {"message": pasted})
    assert (reply.status, text_of(reply, "textarea")) == (400, pasted)


def test_a_large_payload_has_a_small_page_and_downloads_whole(cc, visitor):
    content = json.dumps([{"n": n} for n in range(250_000)]).encode()
    envelope = cc.put(content)
    assert len(visitor.look_up(envelope).data) < 200_000
    assert visitor.get(f"/payloads/{envelope.payload.digest}/download").data == content


@pytest.mark.parametrize(
    ("content", "form", "shown"),
    [
        (
            b'{"a":[12345678901234567890,{}],"b":"x, y',
            "JSON",
            '{\n  "a": [\n    12345678901234567890,\n    {}\n  ],\n  "b": "x, y',
        ),
        (b"[info] started", "text", "[info] started"),
        (b"<svg/>", "text", "<svg/>"),
        (b"", "text", ""),
        (b"a" + "é".encode() * 5000, "text", "a" + "é" * 4095),
        (b"\0A", "hex", f"0000  {'00 41':47}  .A\n"),
    ],
    ids=["cut JSON", "a log", "SVG", "nothing", "a cut character", "binary"],
)
def test_the_bytes_decide_a_previews_form(content, form, shown):
    preview = Previewer().preview(len(content), lambda length: content[:length])
    assert (preview.form, "".join(text for _, text in preview.spans)) == (form, shown)


def test_a_pages_images_share_a_budget():
    previewer, image = Previewer(), b"\xff\xd8\xff" + bytes(4_000_000)
    assert [previewer.preview(len(image), lambda length: image[:length]).form for _ in range(2)] == ["image", "hex"]
