"""Random arrays in awkward layouts, and NumPy's answer for a reduction."""

import functools

import ml_dtypes
import numpy as np

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
INTEGERS = [np.dtype(f"{kind}{width}") for kind in "iu" for width in (1, 2, 4, 8)]
HALVES = [np.dtype(np.float16), BFLOAT16]
FLOATS = [*HALVES, np.dtype(np.float32), np.dtype(np.float64)]
COMPLEX = [np.dtype(np.complex64), np.dtype(np.complex128)]
BOOL = np.dtype(bool)
NUMBERS = [BOOL, *INTEGERS, *FLOATS, *COMPLEX]
RECORD = np.dtype([("id", ">i4"), ("at", "<f8", (2,)), ("alive", "?")])
MOVABLE = [*NUMBERS, RECORD, *map(np.dtype, ("U3", "S5", "M8[ms]", "m8[s]", ">f8", "g"))]

UFUNCS = {
    "sum": np.add,
    "avg": np.add,
    "product": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "band": np.bitwise_and,
    "bor": np.bitwise_or,
    "bxor": np.bitwise_xor,
}
REDUCIBLE = {
    **dict.fromkeys(("sum", "product"), NUMBERS),
    "avg": [*FLOATS, *COMPLEX],
    **dict.fromkeys(("min", "max"), [BOOL, *INTEGERS, *FLOATS]),  # noqa: RUF024
    **dict.fromkeys(("band", "bor", "bxor"), [BOOL, *INTEGERS]),  # noqa: RUF024
}


def pick(rng, options):
    return options[rng.integers(len(options))]


def values(rng, shape, dtype):
    """Integers of the full range. Floats so plain that no order of 8 sums or products rounds."""
    dtype = np.dtype(dtype)
    if dtype.names:
        record = np.zeros(shape, dtype)
        for name in dtype.names:
            record[name] = values(rng, record[name].shape, dtype[name].base)
        return record
    if dtype.kind in "iu":
        info = np.iinfo(dtype)
        native = dtype.newbyteorder("=")
        return np.asarray(rng.integers(info.min, info.max, shape, native, endpoint=True), dtype)
    if dtype.kind == "b":
        return np.asarray(rng.random(shape) < 0.6)
    if dtype.kind in "USMm":
        return np.asarray(rng.integers(0, 999, shape)).astype(dtype)
    real = np.asarray(rng.integers(-4, 5, shape) / 2)
    if dtype.kind == "c":
        real = np.asarray(real + 1j * rng.integers(-2, 3, shape))
    return real.astype(dtype)


def for_each_rank(rng, size, shape, dtype):
    return [values(rng, shape, dtype) for _ in range(size)]


def random_shape(rng, least_ndim=0):
    lengths = rng.choice([0, 1, 1, 2, 2, 3, 3, 4, 5, 7], rng.integers(least_ndim, 4))
    return tuple(lengths.tolist())


def random_lengths(rng, size):
    return rng.choice([0, 0, 1, 2, 3], size).tolist()


def with_length(shape, axis, length):
    changed = list(shape)
    changed[axis] = length
    return tuple(changed)


def split(array, lengths, axis):
    return np.split(array, np.cumsum(lengths)[:-1], axis)


def _every_other(array):
    wide = np.zeros((*array.shape, 2), array.dtype)
    wide[..., 1] = array
    return wide[..., 1]


def _unaligned(array):
    shifted = np.ndarray(array.shape, array.dtype, np.zeros(array.nbytes + 1, np.uint8), 1)
    shifted[...] = array
    return shifted


def _read_only(array):
    frozen = array.copy()
    frozen.flags.writeable = False
    return frozen


LAYOUTS = {
    "c": lambda array: array.copy(),
    "fortran": lambda array: array.copy(order="F"),
    "reversed": lambda array: np.flip(np.flip(array).copy()) if array.ndim else array.copy(),
    "every other": _every_other,
    "unaligned": _unaligned,
    "read-only": _read_only,
}


def in_some_layout(rng, array, rank):
    """An equal array whose layout depends on the rank."""
    layouts = list(LAYOUTS.values())
    return layouts[(rng.integers(len(layouts)) + rank) % len(layouts)](array)


def reduced(op, arrays):
    dtype = arrays[0].dtype
    working = np.float32 if dtype in HALVES else dtype
    with np.errstate(all="ignore"):
        total = functools.reduce(UFUNCS[op], [array.astype(working) for array in arrays])
        if op == "avg" and dtype.kind == "c":
            total = total.real / len(arrays) + 1j * (total.imag / len(arrays))
        elif op == "avg":
            total = total / len(arrays)
        return np.asarray(total).astype(dtype)


def assert_same(result, expected):
    """Equal in shape, dtype and every value, with NaN equal to NaN."""
    assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
    result = np.asarray(result)
    if expected.dtype == BFLOAT16:
        result, expected = result.astype(np.float32), expected.astype(np.float32)
    np.testing.assert_array_equal(result, expected)


def joined(arrays, axis=0):
    return np.concatenate(arrays, axis, dtype=arrays[0].dtype)
