import ast
import asyncio
import os

import pytest

from coatcheck import InvalidRequestError
from coatcheck.integrations.messages import Packer
from tests.support.brokers import Nats, RabbitMq
from tests.support.inspecting import DAY, GRACE
from tests.support.pages import blocks
from tests.support.server_fixtures import server_or_skip

SCAN = os.urandom(5 << 20)  # more than either server takes


@pytest.mark.parametrize(("kind", "index"), [(RabbitMq, 0), (Nats, 1)])
def test_the_recipe_carries_a_large_body_and_releases_it(
    tmp_path, monkeypatch, service_env, shared_service, cc, kind, index
):
    for name in ("COATCHECK_URL", "COATCHECK_KEY"):
        monkeypatch.setenv(name, service_env[name])
    recipe = compile(
        blocks("docs/integrations/any-broker.md", "py")[index], "recipe", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    )
    handled = []
    with server_or_skip(kind, tmp_path) as broker:
        if awaited := eval(recipe, {"address": f"127.0.0.1:{broker.port}", "scan": SCAN, "handle": handled.append}):
            asyncio.run(awaited)
    assert (handled == [SCAN], len(cc.list_payloads().items)) == (True, 1)
    shared_service.advance(GRACE + 1)
    assert cc.list_payloads().items == []


def test_small_messages_pass_between_old_and_new_processes_with_no_call(cut_off):
    packer = Packer(cut_off, "queue", limit=10, release_as="me")
    assert [packer.pack("é" * 5), packer.unpack(b"from an old producer")] == ["é".encode() * 5, b"from an old producer"]
    packer.release(b"from an old producer")


def test_every_body_fits_and_comes_back(cc, mixed_texts, shared_service):
    packer = Packer(cc, "queue", limit=4096)
    sent = [*(text.encode() for text in mixed_texts[:100]), cc.put(SCAN, ttl="1h").to_json()]
    messages = list(map(packer.pack, sent))
    shared_service.advance(44 * DAY)
    assert max(map(len, messages)) <= 4096
    assert list(map(packer.unpack, messages)) == sent
    assert cc.get(sent[-1]) == SCAN


def test_releasing_needs_a_consumers_name(cc):
    with pytest.raises(InvalidRequestError, match="release_as"):
        Packer(cc, "queue").release(b"message")
