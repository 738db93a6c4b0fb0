import ml_dtypes  # noqa: F401  Registers the types' names.
import numpy as np
import pytest

from benday.cpu.codegen.elements import cast
from element_cases import FLOATS, INTEGERS, every_code
from lanes import assert_same, mapped, plain_target

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def converted(array, dtype, **options):
    return mapped(lambda x: [cast(x, np.dtype(dtype))], [array], [dtype], **options)[0]


def every_rounding_case():
    """Each pattern of the top 20 bits, which hold any format's ties, and both its neighbours."""
    tops = np.arange(2**20, dtype=np.uint32) << 12
    return np.concatenate([tops, tops + 1, tops - 1]).view(np.float32)


@pytest.mark.parametrize("name", FLOATS + INTEGERS)
def test_every_code_decodes(name):
    codes = every_code(name)
    assert_same(converted(codes, np.float32), codes.astype(np.float32))


@pytest.mark.parametrize("name", FLOATS)
def test_floats_round_as_ml_dtypes_does(name):
    numbers = every_rounding_case()
    [stored] = mapped(lambda x: [x], [numbers], [name])
    assert_same(stored, numbers.astype(name))


def test_float16_without_the_processors_conversions():
    numbers, codes, target = every_rounding_case(), every_code("float16"), plain_target()
    assert_same(converted(numbers, np.float16, target=target), numbers.astype(np.float16))
    assert_same(converted(codes, np.float32, target=target), codes.astype(np.float32))


@pytest.mark.parametrize("name", FLOATS[:4])
def test_wide_numbers_round_once(name):
    values = np.unique(every_code(name).astype(np.float64))
    ties = (values[1:] + values[:-1]) / 2
    numbers = np.concatenate([ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)])
    assert_same(converted(numbers, name), numbers.astype(name))


def test_wide_integers_round_once():
    ties = np.array([(1 << bit) + (1 << bit - 8) for bit in range(9, 63)])
    numbers = np.concatenate([ties + 1, -ties - 1])
    expected = np.array([(1 << bit) + (1 << bit - 7) for bit in range(9, 63)], np.float64)
    assert converted(numbers, "bfloat16").astype(np.float64).tolist() == [*expected, *-expected]


@pytest.mark.parametrize("name", INTEGERS)
def test_small_integers_wrap(name):
    numbers = every_code("int8")
    assert_same(converted(numbers, name), numbers.astype(name))


def test_any_byte_but_zero_is_true():
    assert converted(every_code("bool"), np.uint8).tolist() == [0] + [1] * 255
