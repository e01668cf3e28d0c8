"""Browsing, extending and releasing holds."""

from starlette.responses import Response

from coatcheck.control import NO_CONTROL
from coatcheck.errors import CoatcheckError
from coatcheck.holding import Holding
from coatcheck.names import check_hold_name
from coatcheck.replies import Released
from coatcheck.units import parse_ttl
from coatcheck_app import wording
from coatcheck_app.catalog.holds import Selection
from coatcheck_app.console import failures, looking_up
from coatcheck_app.console.visits import Visit
from coatcheck_app.service import holding, listing, times

PAGE_SIZE = 50


def browse(visit: Visit, notice: str | None = None) -> Response:
    if not (visit.given("tenant") or visit.caller.key.default_tenant):
        return visit.page("holds.html")
    try:
        tenant, names = visit.tenant(), holding.matching(None, visit.given("prefix"), required=False)
        page = listing.page_of_holds(visit.service, tenant, names, visit.given("cursor"), PAGE_SIZE)
    except CoatcheckError as error:
        return failures.page(visit, error, "holds.html")
    return visit.page("holds.html", tenant=tenant, page=page, notice=notice)


def extend(visit: Visit) -> Response:
    """One named hold, or with no name the TTL hold."""
    asked = Holding.of(NO_CONTROL, visit.given("ttl"), visit.given("name"))
    (held,) = holding.hold(visit.service, visit.tenant(), {looking_up.digest_in_path(visit): None}, asked)
    ends = times.expiry(held.ends_at)
    stays = f"until {wording.moment(ends)}" if ends else "with no expiry"
    return _back_to_findings(visit, f"Extended {visit.given('name') or 'the TTL hold'}. The payload stays {stays}.")


def release(visit: Visit) -> Response:
    digest, name = looking_up.digest_in_path(visit), check_hold_name(visit.given("name") or "")
    return _back_to_findings(visit, _told(visit, holding.release(visit.service, visit.tenant(), [digest], [name])))


def extend_prefix(visit: Visit) -> Response:
    renewed = holding.renew_matching(visit.service, visit.tenant(), _prefix(visit), parse_ttl(visit.given("ttl") or ""))
    return _back_to_holds(visit, f"Extended {wording.count(renewed, 'hold')}.")


def release_prefix(visit: Visit) -> Response:
    return _back_to_holds(visit, _told(visit, holding.release_matching(visit.service, visit.tenant(), _prefix(visit))))


def _prefix(visit: Visit) -> Selection:
    return holding.matching(None, visit.given("prefix") or "")


def _told(visit: Visit, outcome: Released) -> str:
    told, grace = f"Released {wording.count(outcome.released, 'hold')}.", visit.service.settings.release_grace
    if outcome.locked:
        told += f" {wording.count(outcome.locked, 'locked hold')} stayed."
    return f"{told} To undo that, extend within {wording.span(grace)}." if outcome.released and grace else told


def _back_to_findings(visit: Visit, notice: str) -> Response:
    if not visit.may("read"):
        return visit.page("layout.html", notice=notice)
    return looking_up.findings(visit, visit.form.get("message") or looking_up.digest_in_path(visit), notice)


def _back_to_holds(visit: Visit, notice: str) -> Response:
    return browse(visit, notice) if visit.may("read") else visit.page("layout.html", notice=notice)
