"""The public docstrings name all parameters, and their examples work on two ranks."""

import doctest
import inspect
import re

import numpy as np
import pytest

import mpicoll
import mpicoll.cuda

DOCUMENTED = [name for name in mpicoll.__all__ if name != "WORLD"]


@pytest.mark.mpi
@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", DOCUMENTED)
def test_examples(name, rank):
    member, names = getattr(mpicoll, name), {**vars(mpicoll), "np": np, "rank": rank}
    tests = doctest.DocTestFinder().find(member, name, module=False, globs=names)
    assert any(test.examples for test in tests) or issubclass(member, Exception)
    for test in tests:
        for example in test.examples:
            if rank and "# on rank 0" in example.source:
                example.want = "..."
        assert doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(test).failed == 0


def public_callables():
    """The methods that a lazy result takes over from ndarray are NumPy's to document."""
    for name in DOCUMENTED:
        yield name, (value := getattr(mpicoll, name))
        for attribute in vars(value) if inspect.isclass(value) else ():
            method, full_name = getattr(value, attribute, None), f"{name}.{attribute}"
            is_own = getattr(method, "__qualname__", "") == full_name
            if is_own and not attribute.startswith("_") and hasattr(method, "__code__"):
                yield full_name, method
    for name in mpicoll.cuda.__all__:
        yield f"cuda.{name}", getattr(mpicoll.cuda, name)


def section(function, title):
    """The unindented lines under one of NumPy's headings."""
    found = re.search(rf"^{title}\n-+\n(.*?)(\n\n|\Z)", inspect.getdoc(function), re.M | re.S)
    return re.findall(r"^\S.*", found[1], re.M) if found else []


CALLABLES = dict(public_callables())


@pytest.mark.parametrize("name", CALLABLES)
def test_each_parameter_is_documented_in_order(name):
    function = CALLABLES[name]
    assert function.__doc__
    is_exception = inspect.isclass(function) and issubclass(function, Exception)
    signed = function.__init__ if inspect.isclass(function) else function
    parameters = [] if is_exception else list(inspect.signature(signed).parameters)
    if "." in signed.__qualname__ and parameters[:1] == ["self"]:
        del parameters[0]
    entries = [line.partition(" : ")[0] for line in section(function, "Parameters")]
    assert re.findall(r"\w+", " ".join(entries)) == [x for x in parameters if x[0] != "_"]


@pytest.mark.parametrize("name", [x for x in DOCUMENTED if inspect.isfunction(CALLABLES[x])])
def test_each_function_documents_its_result_and_its_errors(name):
    function = CALLABLES[name]
    assert bool(section(function, "Returns")) == (function.__annotations__["return"] != "None")
    assert section(function, "Raises") or name == "progress"
