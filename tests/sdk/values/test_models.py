import collections
import dataclasses
import datetime as dt
import decimal
import enum
import uuid
from typing import Annotated, Any, Generic, Literal, NamedTuple, TypeVar

import numpy
import pandas
import pyarrow
import pytest
from google.protobuf import struct_pb2, wrappers_pb2
from pydantic import BaseModel, BeforeValidator, Field, SecretStr

from coatcheck import Claim, Codec, InvalidEnvelopeError
from coatcheck.codecs import arrow_codec, numpy_codec, pandas_codec
from coatcheck.errors import UnsupportedValueError

BOTH_SIDES = pytest.mark.parametrize("budget", [400, 262_144], ids=["stored", "inline"])


class State(enum.Enum):
    PAID = "paid"


@dataclasses.dataclass
class Line:
    amount: decimal.Decimal
    span: tuple[int, int]
    scan: bytes


class Invoice(BaseModel):
    id: uuid.UUID = Field(alias="invoiceId")
    issued: dt.datetime
    state: State
    tags: set[str]
    lines: dict[int, Line]


LINE = Line(decimal.Decimal("0.10"), (1, 2), b"\xff" * 999)
INVOICE = Invoice(invoiceId=uuid.UUID(int=7), issued="2027-01-05T10:00:00Z", state="paid", tags=["ab"], lines={1: LINE})
MESSAGE = struct_pb2.Struct(fields={str(n): struct_pb2.Value(number_value=n) for n in range(100)})


@BOTH_SIDES
@pytest.mark.parametrize(
    ("value", "kind"),
    [
        (INVOICE, Invoice),
        (LINE, Line),
        ([LINE], list[Line]),
        (MESSAGE, type(MESSAGE)),
        ({"m": MESSAGE}, dict[str, type(MESSAGE)]),
    ],
    ids=["model", "dataclass", "list", "protobuf", "protobuf in a dict"],
)
def test_a_typed_value_reads_back_as_its_type(client, value, kind, budget):
    assert client.unwrap(client.wrap(value, budget=budget).to_json()).value(kind) == value


def test_a_protobuf_message_is_not_read_as_another_type(cc):
    with pytest.raises(InvalidEnvelopeError, match="Struct"):
        cc.unwrap(cc.wrap(MESSAGE)).value(wrappers_pb2.BytesValue)


class Loose(BaseModel):
    extra: Any = None
    password: SecretStr | None = None


@pytest.mark.parametrize(("field", "value"), [("extra", dt.date(2027, 1, 5)), ("extra", (1,)), ("password", "hunter2")])
def test_a_model_that_would_come_back_changed_is_refused(cc, field, value):
    with pytest.raises(UnsupportedValueError, match=f"/{field}"):
        cc.wrap(Loose(**{field: value}))


@BOTH_SIDES
def test_codecs_carry_tables_frames_arrays_and_a_users_own_type(connect, budget):
    own = Codec(complex, "application/x-complex", lambda z: repr(z).encode(), lambda text: complex(text.decode()))
    client = connect(codecs=[arrow_codec(), pandas_codec(), numpy_codec(), own])
    frame = pandas.DataFrame({"n": [1, 2], "s": ["é", None]}, index=pandas.to_datetime(["2027-01-05", "2027-02-01"]))
    value = {"table": pyarrow.table({"a": range(99)}), "frame": frame, "array": [numpy.eye(9, dtype="f4").T], "z": 2j}
    back = client.unwrap(client.wrap(value, budget=budget).to_json()).value()
    assert (back["table"], back["z"]) == (value["table"], 2j)
    pandas.testing.assert_frame_equal(back["frame"], frame)
    numpy.testing.assert_array_equal(back["array"][0], value["array"][0], strict=True)


@pytest.mark.parametrize(
    "value",
    [
        numpy.array([object()]),
        numpy.eye(2).view(type("Image", (numpy.ndarray,), {})),
        pandas.DataFrame({"cells": [[1], [print]]}),
        type("GeoFrame", (pandas.DataFrame,), {})({"a": [1]}),
    ],
    ids=type,
)
def test_a_codec_refuses_what_it_would_pickle_or_change(connect, value):
    with pytest.raises(UnsupportedValueError, match="/data"):
        connect(codecs=[pandas_codec(), numpy_codec()]).wrap({"data": value})


class Cat(BaseModel):
    name: str


class Dog(BaseModel):
    name: str


class Kitten(Cat):
    pass


@dataclasses.dataclass
class Home:
    pets: dict[str, list[Cat | Dog]]


@pytest.mark.parametrize("pet", [Dog(name="Rex"), Kitten(name="Tom")], ids=type)
def test_a_member_that_would_come_back_as_another_class_is_refused(cc, pet):
    with pytest.raises(UnsupportedValueError, match="/pets/yard/1"):
        cc.wrap(Home({"yard": [Cat(name="Tib"), pet]}))


def test_a_union_is_read_in_the_order_that_it_is_written(cc):
    parcel = cc.unwrap(cc.wrap({"name": "Rex"}))
    assert [type(parcel.value(kind)) for kind in (Cat | Dog, Dog | Cat)] == [Cat, Dog]


def test_keys_of_a_string_enum_read_back_as_strings(cc):
    colour = enum.StrEnum("Colour", ["red"])
    assert cc.unwrap(cc.wrap({"by": {colour.red: 1}})).value() == {"by": {"red": 1}}


class Sample(BaseModel, arbitrary_types_allowed=True):
    values: Annotated[numpy.ndarray, BeforeValidator(numpy.array)]


def test_a_model_whose_validator_copies_an_array_is_wrapped(connect):
    client = connect(codecs=[numpy_codec()])
    assert client.unwrap(client.wrap(Sample(values=[1, 2]))).value(Sample).values.tolist() == [1, 2]


class Sum(BaseModel):
    op: Literal["sum"]
    of: "Annotated[Sum | Product, Field(discriminator='op')] | None" = None
    scan: bytes = b""


class Product(Sum):
    op: Literal["product"]


def test_a_deep_value_of_a_recursive_union_is_read(cc):
    Sum.model_rebuild()
    value = {"op": "sum", "scan": b"deep"}
    for _ in range(60):
        value = {"op": "product", "of": value}
    assert cc.unwrap(cc.wrap(value)).value(Product).model_dump(exclude_unset=True) == value


T = TypeVar("T")


@dataclasses.dataclass
class Box(Generic[T]):
    item: T
    more: collections.deque[T]


class Pair(NamedTuple):
    number: int
    scan: Claim[bytes]


@pytest.mark.parametrize("item", [dt.date(2027, 1, 5), b"\xff"])
def test_a_generic_dataclass_reads_back_with_its_argument(cc, item):
    kind = Box[type(item)]
    box = kind(item, collections.deque([item]))
    assert cc.unwrap(cc.wrap(box).to_json()).value(kind) == box


def test_claims_stay_lazy_in_generic_dataclasses_and_named_tuples(cc):
    pair = [1, b"x" * 300_000]
    box = cc.unwrap(cc.wrap({"item": pair, "more": [pair]})).value(Box[Pair], max_size=0)
    assert [box.item.scan.get(), box.more[0].scan.get()] == [pair[1]] * 2


def test_bytes_that_their_decoder_refuses_are_a_broken_envelope(connect):
    client = connect(codecs=[numpy_codec()])
    for content_type, kind in (("application/x-npy", Any), ("application/x-protobuf", wrappers_pb2.StringValue)):
        with pytest.raises(InvalidEnvelopeError, match=content_type):
            client.unwrap(client.put(b"\xff\xff", content_type=content_type)).value(kind)
