"""A kernel would crash on a function or a class that nobody has set."""

from mpicoll._native.records import runtime
from mpicoll._native.upcalls import upcalls


def test_importing_mpicoll_sets_every_upcall():
    names = [name for name in upcalls._fields if not name.startswith("head")]
    assert "make_plan" in names
    assert [name for name in names if not callable(getattr(upcalls, name))] == []


def test_importing_mpicoll_sets_every_class_and_offset():
    names = {name for name in runtime._fields if name.endswith(("_type", "_offset"))}
    names -= {"handle_type", "handle_offset"}  # a kernel learns these from the first communicator
    assert "lazy_type" in names
    assert [name for name in names if not getattr(runtime, name)] == []
