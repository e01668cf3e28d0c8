"""A failed step's result is never taken for data."""

import pytest
from pydantic import BaseModel

from coatcheck import Claim, Control, Dispatcher, InvalidRequestError
from coatcheck.errors import UnsupportedValueError

FAILED = {"status": "failed", "code": "unreadable", "retryable": False}
FORMS = pytest.mark.parametrize(
    "form",
    [
        lambda cc, envelope: envelope,
        lambda cc, envelope: cc.unwrap(envelope),
        lambda cc, envelope: Claim(envelope),
        lambda cc, envelope: cc.unwrap(envelope).value(Claim[dict]),
    ],
    ids=["envelope", "parcel", "claim", "claim that was read"],
)


class Pages(BaseModel):
    pages: list[Claim[dict]]


@pytest.fixture
def done(cc):
    return cc.wrap({"text": "t" * 300_000}, control={"outcome": {"status": "completed"}})


@pytest.fixture
def failed(cc):
    return cc.wrap({"detail": "smudged"}, control={"item": {"id": "page-2"}, "outcome": FAILED})


@FORMS
@pytest.mark.parametrize("status", ["failed", "waiting"])
def test_a_result_that_is_not_completed_is_refused_by_its_path(cc, done, form, status):
    results = [form(cc, each) for each in (done, cc.wrap({"detail": "x"}, control={"outcome": {"status": status}}))]
    for value in ({"pages": results}, Pages(pages=results)):
        for join in (cc.wrap, lambda value: cc.derive(done, value, step_id="join")):
            with pytest.raises(UnsupportedValueError, match=f"'/pages/1'.*{status}.*outcomes=True"):
                join(value)


@FORMS
def test_with_outcomes_each_result_says_how_it_ended(cc, done, failed, form):
    value = {"pages": [form(cc, done), form(cc, failed)], "scan": cc.put(b"%PDF")}
    assert cc.unwrap(cc.derive(done, value, step_id="join", outcomes=True).to_json()).value() == {
        "pages": [
            {"outcome": {"status": "completed"}, "value": {"text": "t" * 300_000}},
            {"outcome": FAILED, "value": {"detail": "smudged"}},
        ],
        "scan": b"%PDF",
    }


def test_a_failed_result_is_forwarded_or_nested_with_its_control(cc, failed):
    assert cc.wrap(cc.unwrap(failed)) == failed
    assert cc.unwrap(cc.wrap(failed)).value() == failed


def test_a_forwarded_result_loses_its_failure_only_if_the_caller_says_so(cc, failed):
    parcel = cc.unwrap(failed)
    for forward in (lambda: cc.derive(failed, parcel, step_id="next"), lambda: cc.wrap(parcel, control=Control())):
        with pytest.raises(UnsupportedValueError, match="failed result"):
            forward()
    cleared = cc.wrap(parcel, control={"outcome": None})
    assert (cleared.control.outcome.status, cleared.control.item.id) == (None, "page-2")


def test_a_dispatcher_gives_no_failure_to_a_handler_as_its_value(cc, failed):
    dispatcher = Dispatcher(cc, lambda route: lambda value: value)
    with pytest.raises(InvalidRequestError, match="unreadable"):
        dispatcher.dispatch(failed)
    assert dispatcher.dispatch(dispatcher.wrap(failed)) == failed
