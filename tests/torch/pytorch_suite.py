"""The CPU tests of PyTorch's own distributed_test.py, on the mpicoll backend.

    mpiexec -n 2 python -m tests.torch.pytorch_suite [--backend gloo] [names of tests]

PyTorch's module is imported as for gloo, so that it skips no test for want of our name. A test that
fails is repeated on gloo, and is excused if it fails there too.
"""

import argparse
import collections
import importlib
import os
import sys
import tempfile
import time
import traceback
import unittest
import warnings
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from mpi4py import MPI

import mpicoll.torch  # noqa: F401

WORLD = MPI.COMM_WORLD
_PATIENCE_SECONDS = 60


def load_tests(folder):
    """PyTorch starts processes for each test. Here they are the ranks of one job."""
    os.environ.update(BACKEND="gloo", WORLD_SIZE=str(WORLD.size), TEMP_DIR=folder)
    os.environ.update(INIT_METHOD="file://", GLOO_SOCKET_IFNAME="lo", MASTER_ADDR="127.0.0.1")
    os.environ["KINETO_LOG_LEVEL"] = "6"  # or each of hundreds of profiles prints two lines
    module = importlib.import_module("torch.testing._internal.distributed.distributed_test")
    if WORLD.size >= 3:
        os.environ["BACKEND"] = "mpi"  # the tests of subgroups, which gloo runs from 8 ranks

    class Tests(module.DistributedTest._DistTestBase, module.TestDistBackend):
        def join_or_run(self, test):
            return test

        def _barrier(self, *arguments, **options):
            """PyTorch's polls a folder ten times a second."""
            request, deadline = self.comm.Ibarrier(), time.monotonic() + _PATIENCE_SECONDS
            while not request.Test():
                assert time.monotonic() < deadline, "a rank has not reached the test's barrier"
                time.sleep(0.001)

        def _test_barrier_timeout(self, group, timeout):
            """The others then make the call, since one that can never finish fails the exit."""
            super()._test_barrier_timeout(group, timeout)
            if module.BACKEND == "mpicoll":
                first, *others = dist.get_process_group_ranks(group)
                if WORLD.rank == first:
                    for rank in others:
                        self.comm.send(None, rank)
                else:
                    self.comm.recv(source=first)
                    dist.barrier(group)

    return module, Tests


def run(module, tests, name, backend, folder):
    """The outcome on all ranks: "passed", "skipped", or the tracebacks."""
    own = Path(folder, f"{name}-{backend}")
    (own / "test_dir").mkdir(parents=True, exist_ok=True)
    os.environ["TEMP_DIR"] = str(own)
    module.BACKEND, module.INIT_METHOD = backend, f"file://{own}/second"
    if name.startswith("test_accumulate_gradients"):
        module.BACKEND = "gloo"  # by which these only choose a model on the CPU
    torch.manual_seed(0)
    case = tests(name)
    case.rank, case.file_name, case.comm = WORLD.rank, str(own / "first"), WORLD.Dup()
    dist.init_process_group(
        backend, case.init_method, timedelta(seconds=_PATIENCE_SECONDS), WORLD.size, WORLD.rank
    )
    try:
        getattr(case, name)()
        case._barrier()
        outcome = "passed"
    except (SystemExit, unittest.SkipTest):
        outcome = "skipped"
    except Exception:
        outcome = f"on rank {WORLD.rank}: {traceback.format_exc()}"
    outcomes = sorted(set(WORLD.allgather(outcome)))
    if dist.is_initialized():
        dist.destroy_process_group()
    return outcomes[0] if len(outcomes) == 1 else "\n".join(outcomes)


def is_for_cpu_backends(test):
    return not getattr(test, "__unittest_skip__", False) or (
        "Only MPI supports" in test.__unittest_skip_why__ and "all_to_all" in test.__name__
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--backend", default="mpicoll")
    parser.add_argument("names", nargs="*")
    options = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    tally = collections.Counter()
    with tempfile.TemporaryDirectory() as own:
        folder = WORLD.bcast(own)
        module, tests = load_tests(folder)
        for name in options.names or sorted(x for x in dir(tests) if x.startswith("test_")):
            if not is_for_cpu_backends(getattr(tests, name)):
                continue
            began = time.monotonic()
            outcome, report = run(module, tests, name, options.backend, folder), ""
            if outcome not in ("passed", "skipped"):
                is_excused = options.backend != "gloo" and (
                    run(module, tests, name, "gloo", folder) != "passed"
                )
                outcome, report = "excused" if is_excused else "failed", f"\n{outcome}"
            tally[outcome] += 1
            if WORLD.rank == 0 and outcome != "skipped":
                print(f"{name}: {outcome} in {time.monotonic() - began:.1f} s{report}", flush=True)
        WORLD.Barrier()
    if WORLD.rank == 0:
        print(", ".join(f"{tally[x]} {x}" for x in ("passed", "failed", "excused", "skipped")))
    return bool(tally["failed"])


if __name__ == "__main__":
    sys.exit(main())
