import dataclasses

import numpy as np
import pytest

import mpicoll
from mpicoll._bench.programs import timing

pytestmark = pytest.mark.mpi


@pytest.mark.parametrize("name", timing.PROGRAMS.members)
def test_both_versions_agree(name, config):
    assert timing.agree(timing.load(name), 40, 6, 0, config)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", timing.PROGRAMS.members)
def test_a_missing_step_is_noticed(name):
    program = timing.load(name)

    def one_short(*arguments):
        return lambda steps: program.with_mpicoll(*arguments)(steps - 1)

    assert not timing.agree(dataclasses.replace(program, with_mpicoll=one_short), 40, 6, 0, None)


@pytest.mark.ranks(1, 2)
def test_the_krylov_solver_solves_its_system(comm):
    from mpicoll._bench.programs import krylov

    x = np.concatenate(comm.allgather(krylov.PROGRAM.with_mpicoll(100, 0, None)(100)))
    _, columns, values, right_side = krylov.system(100, 0)
    np.testing.assert_allclose((values * x[columns]).reshape(-1, 5).sum(1), right_side, atol=1e-6)


@pytest.mark.ranks(1, 3)
def test_the_conservation_law_equals_its_serial_form(comm):
    from mpicoll._bench.programs import conservation_law

    u = np.concatenate(comm.allgather(conservation_law.wave(10, 0)))
    for _ in range(12):
        u = u - 0.9 / u.max() * (u**2 - np.roll(u, 1) ** 2) / 2
    got = conservation_law.PROGRAM.with_mpicoll(10, 0, None)(12)
    np.testing.assert_allclose(np.concatenate(comm.allgather(got)), u, rtol=1e-12)


@pytest.mark.ranks(2, 3)
def test_particles_change_owner_and_none_is_lost(comm, rank, size):
    position, _, identity = timing.load("particles").with_mpicoll(100, 0, None)(6).T
    assert (position // 1 == rank).all()
    assert (identity // 100 != rank).any()
    everyone = mpicoll.all_gather_single(identity, 0, mpicoll.WORLD, sizes="auto")
    assert sorted(everyone.tolist()) == list(range(100 * size))
