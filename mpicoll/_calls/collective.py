"""The one record of a collective, from which every kind of call is derived."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from mpicoll._model.pattern import Pattern, Shape

Arguments = tuple[Any, ...]


class Adjoint(NamedTuple):
    """The collective that carries a gradient back."""

    name: str
    arguments: Arguments
    shape: Shape  # of its input
    #: If given, the gradient is a second input of this shape, and the first is zeros.
    second: Shape | None = None
    #: The names and arguments of further collectives, each on the result of the one before.
    then: tuple[tuple[str, Arguments], ...] = ()


@dataclass(frozen=True, eq=False)
class Collective:
    """Its public function is one call of `entry.launch`. The rest runs only for a new plan."""

    name: str
    #: `check(*arguments as written)` gives them in a plain form, as the other fields take them.
    check: Callable[..., Arguments]
    #: `describe(spec, group, *arguments)` checks them against the input. Lengths may be Lengths.
    describe: Callable[..., Pattern]
    #: `result_shape(shape, rank, size, *arguments)`, which must take torch.compile's symbols too.
    result_shape: Callable[..., Shape]
    #: It has the parameters of `result_shape`. None, or a result of None, stands for no gradient.
    adjoint: Callable[..., Adjoint | None] | None
    #: Whether its first argument is a reduce op that does arithmetic on the input.
    reduces: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        by_name[self.name] = self

    def parts(self, count: int, *arguments: Any) -> tuple[Part, ...]:
        return (Part(self, self.check(*arguments)),)


by_name: dict[str, Collective] = {}


@dataclass(frozen=True, eq=False)
class OnHost(Collective):
    """One that is never fused. Unless it has an adjoint, tensors take it as NumPy's arrays do."""

    #: With several inputs, `describe` takes a tuple of their Specs.
    arity: int = 1
    #: Whether the first result has the dtype of the first input.
    keeps_dtype: bool = True


class Shared:
    """An argument that a key knows by its identity. A plan keeps those of its call alive."""


class Device(Shared):
    """As the last argument of `entry.prepare`, it says that the arrays lie on a GPU.

    They then show only a layout and an address, and may not be read. The call is checked and
    described as any other, and this lowers it.
    """

    #: It is called before the call's group may be opened.
    prepare: Callable[[], None]
    #: It takes the place of `Plan.lowered`.
    lowered: Callable[..., Any]


class Part(NamedTuple):
    """One array's share of a call."""

    collective: Collective
    arguments: Arguments
    #: Whether it has a second input. See `Pattern.paired`.
    is_paired: bool = False
    #: If the input holds the products of a premul_sum, the scalar type of its result.
    products_of: type | None = None
    #: If the input holds Python's integers, what keeps them from wrapping. See `_model.overflow`.
    guard: str = ""

    @property
    def input_count(self) -> int:
        return getattr(self.collective, "arity", 1 + self.is_paired)


class FixedPart(Part):
    """One that a plan keeps. In a key it counts by its identity, which is quicker to read."""

    __slots__ = ()


@dataclass(frozen=True, eq=False)
class Coalesced:
    """A collective on each array of a list."""

    name: str
    collective: Collective
    #: `check(count, *arguments as written)` gives the plain arguments for each array.
    check: Callable[..., Sequence[Arguments]]

    @property
    def reduces(self) -> bool:
        return self.collective.reduces

    def parts(self, count: int, *arguments: Any) -> tuple[Part, ...]:
        return tuple([Part(self.collective, own) for own in self.check(count, *arguments)])


class Inputs(tuple[Any, ...]):
    """Several arrays, where a plain tuple or list would be one."""

    __slots__ = ()
