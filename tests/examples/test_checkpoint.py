"""The example that restarts on another number of ranks."""

import sys

from tests.support import jobs


def run(ranks, *arguments):
    program = jobs.ROOT / "examples/checkpoint.py"
    job = jobs.run([jobs.mpiexec(), "-n", ranks, sys.executable, program, *arguments], timeout=300)
    assert "VERIFIED" in job.succeeded().stdout
    return job.stdout


def test_a_restarted_run_ends_with_the_bits_of_an_unbroken_one(tmp_path):
    unbroken, restarted = tmp_path / "unbroken.bin", tmp_path / "restarted.bin"
    run(1, unbroken, "--until=60")
    assert "steps 0 to 25 on a 2 x 2 mesh" in run(4, restarted, "--until=25")
    assert restarted.read_bytes()[8:] != unbroken.read_bytes()[8:]
    assert "steps 25 to 60 on a 3 x 1 mesh" in run(3, restarted, "--until=60", "--restart")
    assert restarted.read_bytes() == unbroken.read_bytes()
    assert sorted(tmp_path.iterdir()) == [restarted, unbroken]
