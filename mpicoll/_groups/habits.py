"""What mpi4py's spellings do on a group or a mesh: they raise, and name the spelling to use."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar, cast

Method = TypeVar("Method", bound=Callable[..., Any])

#: What to call in the place of each method of a communicator, by its name in lower case.
_FUNCTIONS = {
    "allreduce": "all_reduce(x, 'sum', group)",
    "allgather": "all_gather_single(x, 0, group)",
    "allgatherv": "all_gather_single(x, 0, group, sizes='auto')",
    "alltoall": "all_to_all_single(x, None, None, group)",
    "alltoallv": "all_to_all_single(x, output_split_sizes, input_split_sizes, group)",
    "barrier": "barrier(group)",
    "bcast": "broadcast(x, src, group)",
    "exscan": "scan(x, 'sum', group, exclusive=True)",
    "gather": "gather(x, 0, dst, group)",
    "gatherv": "gather(x, 0, dst, group, sizes='auto')",
    "reduce": "reduce(x, 'sum', dst, group)",
    "reduce_scatter": "reduce_scatter_single(x, 'sum', 0, group, sizes=sizes)",
    "reduce_scatter_block": "reduce_scatter_single(x, 'sum', 0, group)",
    "scan": "scan(x, 'sum', group)",
    "scatter": "scatter(x, 0, src, group)",
    "scatterv": "scatter(x, 0, src, group, sizes=sizes)",
    "split": "split(color, group, key=key)",
}
#: mpi4py also has these with a capital, and in a form that does not block.
_CALLS = {
    spelling: f"result = mpicoll.{call}" if name != "barrier" else f"mpicoll.{call}"
    for name, call in _FUNCTIONS.items()
    for spelling in (name, name.capitalize(), f"I{name}")
}
#: The lower-case methods take any object.
_CALLS |= {
    name: f"{_CALLS[name]} for an array, or mpicoll.{call} for any object"
    for name, call in {
        "allgather": "all_gather_object(obj, group)",
        "alltoall": "all_to_all_object(objs, group)",
        "bcast": "broadcast_object(obj, src, group)",
        "gather": "gather_object(obj, dst, group)",
        "scatter": "scatter_object(objs, src, group)",
    }.items()
}
_MESSAGES = {
    name: f"group.comm.{name}, since messages stay with mpi4py"
    for stem in ("send", "recv", "isend", "irecv", "sendrecv")
    for name in (stem, stem.capitalize())
}

ON_GROUPS = {**_CALLS, **_MESSAGES, "Get_rank": "group.rank()", "Get_size": "group.size()"}
ON_MESHES = {
    **ON_GROUPS,
    **dict.fromkeys(("rank", "Get_rank"), "mesh.get_rank(), or mesh.get_local_rank(dim)"),
    "Get_size": "mesh.size()",
    "coords": "mesh.get_coordinate()",
    "dims": "mesh.shape",
    "periods": "mesh.periodic",
    "Shift": "mpicoll.shift(x, offset, (mesh, dim))",
    "Sub": "mesh[name], or mesh.get_group(dim)",
}
ON_THE_PACKAGE = {
    **_CALLS,
    "all_gather": _CALLS["allgather"],
    "COMM_WORLD": "mpicoll.WORLD",
    "IN_PLACE": "out=x",
    "rank": "mpicoll.WORLD.rank()",
    "size": "mpicoll.WORLD.size()",
    **dict.fromkeys(
        ("MAXLOC", "MINLOC"), "mpicoll.all_reduce_loc(x, index, 'max' or 'min', group)"
    ),
    **{name: f"mpicoll.ReduceOp.{name}" for name in ("SUM", "MIN", "MAX")},
    "PROD": "mpicoll.ReduceOp.PRODUCT",
}


def missing(owner: str, name: str, spellings: dict[str, str]) -> AttributeError:
    fix = f"; use {spellings[name]}" if name in spellings else ""
    return AttributeError(f"{owner} has no attribute {name!r}{fix}")


def add_advice(kind: type, spellings: dict[str, str]) -> None:
    """They are properties, since a `__getattr__` would slow down every other attribute."""

    def refuse(name: str, _: object) -> NoReturn:
        raise missing(f"a {kind.__name__}", name, spellings)

    for name in spellings:
        setattr(kind, name, property(functools.partial(refuse, name)))


def not_a_number(method: Method) -> Method:
    """For a method that is a number in mpi4py, where `rank == 0` would be false on every rank."""
    return cast(Method, _Descriptor(method))


class _Descriptor:
    def __init__(self, method: Callable[..., Any]) -> None:
        self.method = method

    def __get__(self, owner: Any, kind: type | None = None) -> Any:
        return self.method if owner is None else _OnlyCallable(self.method, owner)


class _OnlyCallable:
    """A bound method that raises wherever a number would have given an answer."""

    __slots__ = ("_method", "_owner")

    def __init__(self, method: Callable[..., Any], owner: Any) -> None:
        self._method, self._owner = method, owner

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return self._method(self._owner, *arguments, **options)

    def __repr__(self) -> str:
        return f"<method {self._method.__name__} of {self._owner!r}>"

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        name = self._method.__name__
        raise TypeError(
            f"{self._method.__qualname__} is a method here, unlike mpi4py's; write {name}()"
        )


for _name in (
    *("eq", "ne", "lt", "le", "gt", "ge", "hash", "bool", "str", "format", "index", "int", "float"),
    *(
        side + name
        for name in ("add", "sub", "mul", "truediv", "floordiv", "mod")
        for side in ("", "r")
    ),
    *("array", "reduce_ex"),
):
    setattr(_OnlyCallable, f"__{_name}__", _OnlyCallable._refuse)
