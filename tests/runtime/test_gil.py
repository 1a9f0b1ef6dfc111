"""A free-threaded Python must keep its GIL."""

from tests.support import jobs


def test_the_first_call_is_refused_without_it():
    source = """
        import sys, mpicoll
        for is_enabled in (False, False, True):
            sys._is_gil_enabled = lambda: is_enabled
            try:
                print(int(mpicoll.all_reduce(7, "sum", mpicoll.WORLD)))
            except mpicoll.CollectiveError as refusal:
                print("PYTHON_GIL=1" in str(refusal))
    """
    assert jobs.run_script(source, ranks=1).succeeded().stdout.split() == ["True", "True", "7"]
