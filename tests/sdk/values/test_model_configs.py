"""Generated pydantic models, with any aliases and config, read back equal or are refused by path."""

import collections
import dataclasses
import datetime as dt
import decimal
import enum
import fractions
import ipaddress
import math
import pathlib
import uuid
from typing import Annotated, Any, Literal

import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import AliasChoices, AliasPath, BaseModel, Field, alias_generators

from coatcheck.errors import UnsupportedValueError
from tests.sdk.values.generating import BERLIN, REPEATED_HOUR, TEXT, ZONES, examples


class Colour(enum.Enum):
    RED = "red"


class Level(enum.IntEnum):
    HIGH = 2


class Tag(BaseModel, frozen=True):
    name: str


@dataclasses.dataclass
class Point:
    x: float


class Money:
    def __init__(self, cents):
        self.cents = int(getattr(cents, "cents", cents))

    def __eq__(self, other):
        return self.cents == other.cents


TIMES = st.datetimes(timezones=st.none() | ZONES) | st.sampled_from(REPEATED_HOUR)
LEAVES = [
    (int, st.integers()),
    (float, st.floats()),
    (bool, st.booleans()),
    (str, TEXT | st.just(" Aa ")),
    (bytes, st.binary(max_size=4)),
    (complex, st.complex_numbers(max_magnitude=1e6)),
    (decimal.Decimal, st.decimals(allow_nan=False, allow_infinity=False)),
    (fractions.Fraction, st.fractions()),
    (uuid.UUID, st.uuids()),
    (dt.datetime, TIMES),
    (dt.date, st.dates()),
    (dt.time, st.times()),
    (dt.timedelta, st.timedeltas()),
    (Colour, st.just(Colour.RED)),
    (Level, st.just(Level.HIGH)),
    (Literal["a", 1], st.sampled_from(["a", 1])),
    (pathlib.Path, st.just("a/b")),
    (ipaddress.IPv4Address, st.ip_addresses(v=4)),
    (pydantic.AnyUrl, st.just(pydantic.AnyUrl("https://example.com/a"))),
    (pydantic.Json[list[int]], st.just("[1]")),
    (pydantic.Base64Bytes, st.just(b"/w==")),
    (Point, st.builds(Point, st.floats())),
    (set[dt.datetime], st.sets(TIMES, max_size=2)),
    (frozenset[str], st.frozensets(TEXT)),
    (dict[int, str], st.dictionaries(st.integers(), TEXT, max_size=3)),
    (dict[dt.datetime, int], st.dictionaries(TIMES, st.integers(), max_size=2)),
    (dict[Level, bool], st.just({Level.HIGH: True})),
    (int | str, st.integers() | st.just("1")),
    (Any, st.sampled_from([None, 1, "a", b"\xff", {"k": [1.5]}])),
]
SHAPES = [
    lambda kind, values: (kind, values),
    lambda kind, values: (kind | None, values | st.none()),
    lambda kind, values: (list[kind], st.lists(values, max_size=2)),
    lambda kind, values: (tuple[kind, int], st.tuples(values, st.integers())),
    lambda kind, values: (dict[str, kind], st.dictionaries(TEXT, values, max_size=2)),
    lambda kind, values: (collections.deque[kind], st.lists(values, max_size=2).map(collections.deque)),
]
ALIASES = [
    lambda name: {},
    lambda name: {"alias": f"{name}-alias"},
    lambda name: {"serialization_alias": f"{name}-out"},
    lambda name: {"validation_alias": f"{name}-in"},
    lambda name: {"validation_alias": f"{name}-in", "serialization_alias": f"{name}-out"},
    lambda name: {"validation_alias": AliasChoices(f"{name}-1", f"{name}-2")},
    lambda name: {"validation_alias": AliasPath(f"{name}-path", 0)},
]
CONFIGS = st.fixed_dictionaries(
    {},
    optional={
        "alias_generator": st.sampled_from(
            [alias_generators.to_camel, pydantic.AliasGenerator(serialization_alias=alias_generators.to_pascal)]
        ),
        "extra": st.sampled_from(["allow", "forbid"]),
        "ser_json_bytes": st.sampled_from(["base64", "hex"]),
        "val_json_bytes": st.sampled_from(["base64", "hex"]),
        "ser_json_inf_nan": st.sampled_from(["constants", "strings"]),
        "ser_json_temporal": st.sampled_from(["seconds", "milliseconds"]),
        "ser_json_timedelta": st.just("float"),
        "val_temporal_unit": st.just("milliseconds"),
        "revalidate_instances": st.just("subclass-instances"),
        **dict.fromkeys(
            [
                *("serialize_by_alias", "validate_by_name", "use_enum_values", "strict", "frozen"),
                *("str_strip_whitespace", "str_to_upper", "coerce_numbers_to_str", "polymorphic_serialization"),
            ],
            st.just(True),
        ),
    },
)


@st.composite
def models(draw, depth=1):
    fields, values, config = {}, {}, draw(CONFIGS)
    for name in ["first_field", "second_field", "third"][: draw(st.integers(1, 3))]:
        if depth and draw(st.integers(0, 4)) == 4:
            inner = draw(models(depth - 1))
            kind, members = type(inner), st.just(inner)
        else:
            kind, members = draw(st.sampled_from(LEAVES))
        kind, members = draw(st.sampled_from(SHAPES))(kind, members)
        default = draw(st.sampled_from([..., ..., None]))  # None is no valid value of most types
        fields[name] = kind, Field(default, **draw(st.sampled_from(ALIASES))(name))
        if default is ... or draw(st.booleans()):
            values[name] = draw(members)
    if config.get("extra") == "allow":
        values["MORE"] = [1, "a"]
    computed = {"count": pydantic.computed_field(property(lambda self: 3), return_type=int)}
    kind = pydantic.create_model("Generated", __config__=config, __validators__=computed, **fields)
    return kind.model_validate(values, strict=False, by_name=True)


def comparable(value):
    """Python's `==` fails for NaN, and for a time in a repeated hour that has another zone."""
    if isinstance(value, BaseModel | Point):
        return type(value), comparable(dict(value) if isinstance(value, BaseModel) else vars(value))
    if isinstance(value, dict):
        return {comparable(key): comparable(member) for key, member in value.items()}
    if isinstance(value, list | tuple | set | frozenset | collections.deque):
        return type(value)(map(comparable, value))
    if isinstance(value, dt.datetime) and value.tzinfo:
        return "instant", value.replace(tzinfo=None) - dt.datetime.min - value.utcoffset()  # noqa: DTZ901
    return "NaN" if isinstance(value, float) and math.isnan(value) else (type(value), value)


def read_back(cc, model):
    return cc.unwrap(cc.wrap(model).to_json()).value(type(model))


@examples(400)
@given(models())
def test_any_model_reads_back_equal(cc, model):
    assert comparable(read_back(cc, model)) == comparable(model)


class Meeting(BaseModel):
    at: dt.datetime


@pytest.mark.parametrize(
    "time",
    [*REPEATED_HOUR, dt.datetime(2026, 3, 29, 2, 30, tzinfo=BERLIN), dt.datetime(1880, 1, 1, tzinfo=BERLIN)],
    ids=["summer time", "winter time", "the skipped hour", "an offset with seconds"],
)
def test_a_time_in_the_hour_that_repeats_reads_back_as_the_same_instant(cc, time):
    assert read_back(cc, Meeting(at=time)).at.timestamp() == time.timestamp()


class Swapped(BaseModel):
    source: str = Field(alias="target")
    target: str = Field(alias="source")


class Open(BaseModel, extra="allow", serialize_by_alias=True):
    count: int = Field(0, serialization_alias="n")


class Tagged(BaseModel):
    tags: set[Tag]


class Priced(BaseModel):
    price: Annotated[
        Money, pydantic.PlainValidator(Money), pydantic.PlainSerializer(lambda money: money.cents, when_used="json")
    ]
    tags: set[str]


class Ranked(BaseModel):
    ranks: Annotated[
        collections.OrderedDict[str, int],
        pydantic.BeforeValidator(collections.OrderedDict),
        pydantic.PlainSerializer(lambda ranks: list(ranks.items())),
    ]


@pytest.mark.parametrize(
    "model",
    [
        Swapped(source="a", target="b"),
        Open(count=1, more=2),
        Tagged(tags={Tag(name=name) for name in "abcdef"}),
        Priced(price=250, tags=set("abcdef")),
        Ranked(ranks={"b": 1, "a": 2}),
    ],
    ids=type,
)
def test_a_model_with_its_own_way_to_dump_reads_back_equal_with_its_sets_sorted(cc, model):
    assert read_back(cc, model) == model
    tags = cc.wrap(model).payload.data.get("tags", [])
    assert tags == sorted(tags, key=repr)


def test_a_default_that_is_left_out_is_never_one_that_a_factory_makes(cc):
    class Report(BaseModel):
        pages: int = None
        day: dt.date = Field(default_factory=lambda: dt.date(2026, 1, 5))

    assert cc.wrap(Report()).payload.data == {"day": "2026-01-05"}


class Label(Tag):
    pass


@pytest.mark.parametrize(
    ("kind", "value", "path"),
    [
        (Any, Tag(name="a"), "/0/field"),
        (dict[str, Any], {"point": Point(1)}, "/0/field/point"),
        (Label | Tag, Tag(name="a"), "/0/field"),
        (collections.OrderedDict[str, int], collections.OrderedDict(b=1, a=2), "/0/field"),
        (list[Any], [1, math.nan], "/0/field/1"),
        (list[Any], [1, object()], "/0/field/1"),
        (list[dt.date | str], [dt.date(2026, 1, 5)], "/0/field/0"),
        (dict[Any, int], {1: 1, "1": 1}, "/0/field/1"),
        (Annotated[int, pydantic.AfterValidator(lambda number: number + 1)], 1, "/0/field"),
    ],
)
def test_what_would_come_back_changed_is_refused_by_its_path(cc, kind, value, path):
    with pytest.raises(UnsupportedValueError) as refusal:
        cc.wrap([pydantic.create_model("Holder", field=kind)(field=value)])
    assert refusal.value.facts["path"] == path


def test_an_iterator_is_refused_and_not_used_up(cc):
    model = pydantic.create_model("Lazy", rows=collections.abc.Iterable[int])(rows=iter([1, 2]))
    with pytest.raises(UnsupportedValueError, match="/rows"):
        cc.wrap(model)
    assert list(model.rows) == [1, 2]
