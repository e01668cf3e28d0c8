"""NumPy arrays and scalars read back with their type, dtype, shape and values."""

import numpy
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as generated

from tests.sdk.values.generating import CELLS, TEXT, examples, objects, spelled

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

SHAPES = generated.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=3)
SIMPLE = generated.scalar_dtypes() | generated.byte_string_dtypes() | generated.unicode_string_dtypes()
RECORDS = generated.array_dtypes(SIMPLE | generated.array_dtypes(SIMPLE, max_size=2), allow_subarrays=True, max_size=3)
VIEWS = st.sampled_from(
    [
        lambda array: array,
        lambda array: array.T,
        lambda array: array[::-2] if array.ndim else array,
        lambda array: numpy.broadcast_to(array, (2, *array.shape)),
        lambda array: array[list(array.dtype.names[::-2])] if array.dtype.names else array,
        lambda array: array.view(numpy.recarray),
    ]
)


def assert_same(back, array):
    assert (type(back), back.dtype, back.shape) == (type(array), array.dtype, array.shape)
    assert back.dtype.metadata == array.dtype.metadata
    if array.dtype.names:
        for name in array.dtype.names:
            assert_same(numpy.asarray(back)[name], numpy.asarray(array)[name])
    elif array.dtype.hasobject:
        assert spelled(back.tolist()) == spelled(array.tolist())
    else:
        numpy.testing.assert_array_equal(back, array, strict=True)


@examples(300)
@given(generated.arrays(SIMPLE | RECORDS, SHAPES), VIEWS)
def test_any_array_reads_back_the_same(sent, array, view):
    assert_same(back := sent(view(array)), view(array))
    assert back.flags.writeable


@examples(100)
@given(st.lists(CELLS, max_size=4))
def test_an_array_of_objects_reads_back_the_same(sent, cells):
    assert_same(sent(objects(cells * 2).reshape(2, -1)), objects(cells * 2).reshape(2, -1))


@examples(60)
@given(generated.arrays(SIMPLE, SHAPES), st.data(), st.booleans())
def test_a_masked_array_keeps_its_mask_and_what_is_under_it(sent, array, data, hard):
    masked = numpy.ma.array(array, mask=data.draw(generated.arrays(bool, array.shape)), hard_mask=hard)
    back = sent(masked)
    assert_same(back.data, array)
    assert (back.mask.tolist(), back.hardmask) == (masked.mask.tolist(), hard)
    assert repr(back.fill_value) == repr(masked.fill_value)


@examples(30)
@given(st.lists(TEXT | st.none()))
def test_variable_width_strings_read_back_the_same(sent, texts):
    array = numpy.array(texts, numpy.dtypes.StringDType(na_object=None))
    assert_same(sent(array), array)


@examples(200)
@given(generated.arrays(SIMPLE | RECORDS, ()))
def test_any_scalar_reads_back_equal_and_as_its_type_unless_that_is_pythons_too(sent, array):
    back = sent(scalar := array[()])
    if isinstance(scalar, float | str | bytes) and type(back) in (float, str, bytes):
        assert back == scalar
    else:
        assert type(back) is type(scalar)
        assert_same(numpy.asarray(back), numpy.asarray(scalar))


@pytest.mark.parametrize(
    "value",
    [
        numpy.float32(1.5),
        numpy.int64(3),
        numpy.bool_(True),
        numpy.longlong(3),
        numpy.longdouble(1) / 3,
        numpy.float64("nan"),
        numpy.array(3),
        numpy.rec.array([(1, "a")], names="n,s")[0],
        numpy.array([(1, [2]), (3, None)], [("n", "i4"), ("any", object)]),
        numpy.ones(2, numpy.dtype([("a", "u1"), ("b", "f8")], align=True)),
        numpy.ones(2, numpy.dtype("f8", metadata={"unit": "m"})),
        numpy.ones(2, [("größe 大", "f4")]),
        numpy.zeros(2, []),
        numpy.eye(2).view(numpy.matrix),
    ],
    ids=repr,
)
def test_scalars_in_a_dict_and_uncommon_arrays_read_back_the_same(sent, value):
    assert_same(sent(value), value)


@pytest.mark.parametrize("count", [900, 5000])
def test_a_structured_array_with_many_named_fields_reads(scientist, count):
    array = numpy.ones(3, [(f"sensor_{number}", "f4") for number in range(count)])
    envelope = scientist.wrap(array, budget=1000)
    assert envelope.payload.content_type == "application/x-npy"
    assert_same(scientist.unwrap(envelope).value(), array)
