import pytest

from coatcheck.control import NO_CONTROL
from coatcheck.errors import CorruptError
from coatcheck.holding import Holding
from coatcheck_app.service import checking_in, holding, paging, reading
from coatcheck_app.service.core import Service
from coatcheck_app.service.starting import prepare
from coatcheck_app.settings import Settings
from tests.support.inspecting import DAY, HOUR, flip_byte


def test_a_damaged_payload_that_must_change_stores_does_not_stop_the_renewal_of_others(new_catalog, tmp_path):
    stores = {name: {"url": (tmp_path / name).as_uri()} for name in ("brief", "lasting")}
    placement = [{"store": name} for name in stores]
    prepare(settings := Settings(data_dir=tmp_path, database_url=new_catalog(), stores=stores, placement=placement))
    with Service(settings) as service:
        service.sites.named("brief").store.max_ttl = HOUR
        now = service.database.read(lambda session: session.now)
        held = Holding.of(NO_CONTROL, "10m", "run/page")
        pages = [checking_in.check_in(service, "acme", b"page %d" % number, held, now) for number in range(3)]
        damaged, *healthy = sorted(pages)
        flip_byte(next((tmp_path / "brief").rglob(damaged.blob.blob_key)), 0)
        with pytest.raises(CorruptError, match=f"{damaged.digest}.* not renewed"):
            holding.renew_matching(service, "acme", holding.matching(None, "run"), DAY)
        renewed = [reading.find(service, "acme", page.digest).remaining > HOUR for page in (damaged, *healthy)]
        assert renewed == [False, True, True]


def test_a_page_ends_early_when_moving_its_payloads_takes_long(tmp_path, monkeypatch):
    stores = {name: {"url": (tmp_path / name).as_uri()} for name in ("brief", "lasting")}
    prepare(settings := Settings(data_dir=tmp_path, stores=stores, placement=[{"store": name} for name in stores]))
    monkeypatch.setattr(paging, "_SECONDS_A_PAGE", 0)
    with Service(settings) as service:
        service.sites.named("brief").store.max_ttl = HOUR
        now = service.database.read(lambda session: session.now)
        for number in range(3):
            checking_in.check_in(service, "acme", bytes(number), Holding.of(NO_CONTROL, "10m", "run/page"), now)
        counts, cursor = [], None
        while cursor or not counts:
            pager = paging.Pager(100, cursor)
            counts.append(holding.renew_matching(service, "acme", holding.matching(None, "run"), DAY, pager))
            cursor = pager.cursor
        assert counts == [0, 0, 0, 3, 0]
