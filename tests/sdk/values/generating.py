"""What the property tests share: their settings, and cells of every kind that a frame or an array may hold."""

import collections
import datetime as dt
import zoneinfo

import numpy
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

BERLIN = zoneinfo.ZoneInfo("Europe/Berlin")
ZONES = st.sampled_from([dt.UTC, BERLIN, dt.timezone(dt.timedelta(hours=5, minutes=30))])
REPEATED_HOUR = [dt.datetime(2026, 10, 25, 2, 30, tzinfo=BERLIN, fold=fold) for fold in (0, 1)]
TEXT = st.text("aé\0 😀", max_size=3)

SCALAR_KINDS = [
    st.booleans(),
    st.integers(-5, 5),
    st.integers(),
    st.floats(),
    st.complex_numbers(),
    TEXT,
    st.binary(max_size=3),
    st.decimals(-100, 100),
    st.fractions(max_denominator=9),
    st.uuids(),
    st.dates(),
    st.times(),
    st.timedeltas(),
    st.datetimes(),
    st.datetimes(dt.datetime(1980, 1, 1), dt.datetime(2040, 1, 1), timezones=ZONES) | st.sampled_from(REPEATED_HOUR),  # noqa: DTZ001
    st.sampled_from([numpy.float32(0.1), numpy.float64(2), numpy.int8(3), numpy.str_("s"), numpy.True_]),
]


def containers_of(members):
    return [
        st.lists(members, max_size=3),
        st.lists(members, max_size=3).map(tuple),
        st.dictionaries(st.sampled_from("abc"), members),
        st.dictionaries(st.sampled_from([2, 1, "a"]), members).map(collections.OrderedDict),
        st.sets(st.integers(0, 9) | TEXT, max_size=3),
        st.lists(st.floats(width=32), max_size=3).map(lambda numbers: numpy.array(numbers, "f4")),
    ]


CELLS = st.recursive(st.one_of(st.none(), *SCALAR_KINDS), lambda inner: st.one_of(containers_of(inner)), max_leaves=4)


def examples(count):
    return settings(
        max_examples=count, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck)
    )


def objects(cells):
    return numpy.fromiter(cells, object, len(cells))


def spelled(cell):
    """Tells 1 from 1.0, a list from an array and None from NaN."""
    if isinstance(cell, list | tuple):
        return type(cell), list(map(spelled, cell))
    if isinstance(cell, dict):
        members = [(key, spelled(member)) for key, member in cell.items()]
        return type(cell), members if isinstance(cell, collections.OrderedDict) else dict(members)
    if isinstance(cell, dt.datetime) and cell.tzinfo:
        return type(cell), cell.isoformat(), cell.tzname(), getattr(cell.tzinfo, "key", "UTC")
    return type(cell), cell if isinstance(cell, set) else repr(cell)
