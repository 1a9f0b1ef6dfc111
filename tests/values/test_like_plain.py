"""Under every method, operator and built-in, a lazy result acts as the plain one."""

import builtins
import copy
import math
import operator
import pickle
import warnings

import numpy as np
import pytest

from mpicoll import AsyncCollectiveTensor

DTYPES = ["?", "u1", "i4", "i8", "f2", "f8", ">f8", "c16", "U2", "M8[s]", "i2,f4"]
SHAPES = [(), (0,), (1,), (3,), (2, 2), (2, 1, 3)]


class Unfinished:
    """The array holds other values until it is waited for."""

    def __init__(self, values):
        self.values, self.array = values, np.full_like(values, np.array(9).astype(values.dtype))

    def wait(self, timeout=None):
        if self.values is not None:
            self.array[...], self.values = self.values, None

    def test(self):
        return self.values is None


def lazy(values):
    pending = Unfinished(values.copy())
    return AsyncCollectiveTensor(pending.array, pending)


def drawn(rng, dtype, shape):
    numbers = rng.integers(0, 3, shape) + rng.random(shape) * (np.dtype(dtype).kind in "fc")
    return np.array(numbers).astype("i8" if dtype[0] == "M" else "f8").astype(dtype)


def samples(rng):
    return [drawn(rng, dtype, shape) for dtype in DTYPES for shape in SHAPES]


def described(value):
    if isinstance(value, AsyncCollectiveTensor):
        value = value.wait()
    if isinstance(value, np.ndarray | np.generic):
        return type(value), value.shape, value.dtype, repr(value.tolist())
    if isinstance(value, memoryview):
        return value.format, value.tobytes()
    if isinstance(value, list | tuple) or hasattr(value, "__next__"):
        return [described(entry) for entry in value]
    return type(value), repr(value)


def outcome(use, x):
    """What it gives or raises, and what it leaves in `x`."""
    with warnings.catch_warnings(action="ignore"):
        try:
            return described(use(x)), described(x)
        except Exception:
            return "raises"


def compare(use, values, *, may_raise=False):
    expected, got = outcome(use, values.copy()), outcome(use, lazy(values))
    assert got == expected or (may_raise and got == "raises"), (values, use)
    return got != "raises"


ARGUMENTS = [(), (0,), (1,), (-1,), (0, 0), (0, 1), ([0],), ([True],), ("f4",), ("u1", 0)]
OWN_ARGUMENTS = {"choose": [([5, 6, 7],)], "setfield": [(1, "u1")], "to_device": [("cpu",)]}
ON_FILES = {"dump": pickle.loads, "tofile": bytes}
MEMBERS = [name for name in dir(np.ndarray) if not name.startswith("_")]
#: NumPy 2.0 to 2.2 keep these names, only to say that they are gone.
REMOVED = ("itemset", "newbyteorder", "ptp")


@pytest.mark.parametrize("name", [name for name in MEMBERS if name not in REMOVED])
def test_a_member(name, rng, tmp_path):
    def written(x):
        getattr(x, name)(str(tmp_path / "file"))
        return ON_FILES[name]((tmp_path / "file").read_bytes())

    if name in ON_FILES:
        uses = [written]
    elif name == "resize":
        uses = [lambda x: x.resize(5, refcheck=False)]
    elif name == "ctypes":
        uses = [lambda x: tuple(x.ctypes.shape)]
    elif callable(getattr(np.ndarray, name)):
        given = OWN_ARGUMENTS.get(name, ARGUMENTS)
        uses = [operator.methodcaller(name, *arguments) for arguments in given]
    else:
        uses = [operator.attrgetter(name)]
    worked = [compare(use, x) for x in samples(rng) for use in uses]
    assert any(worked)


class Overriding(np.ndarray):
    """Python lets its reflected methods go first."""

    def __radd__(self, other):
        return "radd"

    def __gt__(self, other):
        return "gt"


class Foreign:
    __array_ufunc__ = None

    def __rmul__(self, other):
        return "rmul"


def operands(rng, x):
    like = drawn(rng, "i8", x.shape)
    with warnings.catch_warnings(action="ignore"):
        subclasses = np.matrix([[1, 2], [3, 4]]), np.char.array(["1. "])
    return [
        *(2, 0.5, True, "1.", None, [1], np.float32(2), x.copy(), like, like.view(Overriding)),
        *(*subclasses, np.ma.array(like, mask=like == 1), Foreign()),
    ]


ARITHMETIC = "add sub mul matmul truediv floordiv mod pow lshift rshift and or xor"
BINARY = f"{ARITHMETIC} lt le eq ne gt ge divmod contains getitem".split()


@pytest.mark.parametrize("name", BINARY)
def test_a_binary_operator(name, rng):
    function, worked = divmod if name == "divmod" else getattr(operator, f"__{name}__"), []
    for x in samples(rng):
        for other in operands(rng, x):
            worked.append(compare(lambda x, other=other: function(x, other), x))
            if x.size or name != "getitem":  # NumPy takes any other empty object for indices
                worked.append(compare(lambda x, other=other: function(other, x), x))
        worked.append(compare(lambda x: function(x, x), x))
    assert any(worked)


@pytest.mark.parametrize("name", ARITHMETIC.split())
def test_an_operator_in_place(name, rng):
    function, worked = getattr(operator, f"__i{name}__"), []
    for x in samples(rng):
        for other in operands(rng, x):
            if isinstance(other, np.ndarray):
                worked.append(compare(lambda x, other=other: function(copy.deepcopy(other), x), x))
            if x.ndim:
                worked.append(compare(lambda x, other=other: function(x, other), x))
                continue
            number = lazy(x)
            got = outcome(lambda x, other=other: function(x, other), number)
            assert described(number) == described(x)
            in_place = outcome(lambda x, other=other: function(x.copy(), other), x)
            anew = outcome(lambda x, other=other: getattr(operator, f"__{name}__")(x, other), x)
            assert got == (anew if in_place == "raises" else in_place), (x, other)
    assert any(worked)


#: They ask about the object and not its value, or take no value at all.
NOT_OF_VALUES = """ascii breakpoint classmethod copyright credits dir exit help id input license
    object open print property quit repr slice staticmethod type vars"""
BUILT_INS = {
    name: function
    for name, function in vars(builtins).items()
    if callable(function) and name.islower() and name not in NOT_OF_VALUES.split()
    if name[0] != "_"
}
#: These want the buffer protocol.
OF_BUFFERS = ("bytearray", "memoryview", "eval", "exec")
UNARY = {
    **BUILT_INS,
    **{x.__name__: x for x in (operator.neg, operator.pos, operator.invert, operator.index)},
    **{x.__name__: x for x in (math.sqrt, math.isnan, math.fsum, math.prod, copy.copy)},
    "format with a width": "{:>9}".format,
    "pow with a modulus": lambda x: pow(x, 2, 5),
    "from_bytes": lambda x: int.from_bytes(x.reshape(-1)),
}


@pytest.mark.parametrize("name", [name for name in UNARY if name != "round"])
def test_a_built_in(name, rng):
    for x in samples(rng):
        compare(UNARY[name], x, may_raise=name in OF_BUFFERS)


@pytest.mark.parametrize("use", [math.floor, math.ceil, math.trunc, round])
@pytest.mark.parametrize("number", [2.5, -2.5, 3.5, 1e300, 2**53 + 1, -(2**63), 2**64 - 1])
def test_rounding_is_that_of_the_number(use, number):
    assert described(use(lazy(np.array(number)))) == described(use(number))
    with pytest.raises(TypeError):
        use(lazy(np.full(2, number)))
