import dataclasses
import itertools

import numpy as np
import pytest

import mpicoll
from mpicoll._bench import harness
from mpicoll._bench.programs import timing

pytestmark = pytest.mark.mpi


def wrong(program, config=None):
    with timing.versions(program, 40, config) as set_ups:
        assert len(set_ups) == 1 + 2 ** len(program.options)
        return harness.on_any_rank(timing.wrong_here(program, set_ups, 6, 0))


def whole(comm, block):
    """From every rank's block of the last two axes."""
    from mpicoll._bench.programs import grid

    blocks, columns = comm.allgather(block), grid.mesh_shape()[1]
    return np.block([blocks[at : at + columns] for at in range(0, len(blocks), columns)])


@pytest.mark.parametrize("name", timing.PROGRAMS.members)
def test_all_versions_agree(name, config):
    assert wrong(timing.load(name), config) == []


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", timing.PROGRAMS.members)
def test_a_missing_step_is_noticed(name):
    program = timing.load(name)

    def one_short(*arguments):
        return lambda steps: program.with_mpicoll(*arguments)(steps - 1)

    assert wrong(dataclasses.replace(program, with_mpicoll=one_short)) == ["mpicoll"]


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


@pytest.mark.ranks(1, 4)
def test_jacobi_equals_its_serial_form(comm):
    from mpicoll._bench.programs import jacobi

    right_side = whole(comm, jacobi.source(12, 0))
    u = np.zeros_like(right_side)
    for _ in range(8):
        old, p = u, np.pad(u, 1)
        u = (p[:-2, 1:-1] + p[2:, 1:-1] + p[1:-1, :-2] + p[1:-1, 2:] + right_side) / 4
    got, residual = jacobi.PROGRAM.with_mpicoll(12, 0, None)(8)
    np.testing.assert_allclose(whole(comm, got), u, atol=1e-13)
    assert residual.item() == pytest.approx(((u - old) ** 2).sum())


@pytest.mark.ranks(1, 4)
def test_lattice_boltzmann_equals_its_serial_form(comm):
    from mpicoll._bench.programs import lattice_boltzmann as lb

    f = whole(comm, lb.fluid(12, 0)[:, 1:-1, 1:-1])
    moves = np.array(list(itertools.product((-1, 0, 1), repeat=2)))
    for _ in range(8):
        f = np.array([np.roll(p, move, (0, 1)) for p, move in zip(f, moves, strict=True)])
        u = np.tensordot(moves.T, f, 1) / f.sum(0)
        along = np.tensordot(moves, u, 1)
        shape = 1 + 3 * along + 4.5 * along**2 - 1.5 * (u**2).sum(0)
        f += lb.OMEGA * (lb.WEIGHTS[:, None, None] * f.sum(0) * shape - f)
    np.testing.assert_allclose(whole(comm, lb.PROGRAM.with_mpicoll(12, 0, None)(8)), f, rtol=1e-12)


@pytest.mark.ranks(1, 2, 4)
def test_particle_in_cell_equals_its_serial_form(comm):
    from mpicoll._bench.programs import grid
    from mpicoll._bench.programs import particle_in_cell as pic

    rows = np.concatenate(comm.allgather(pic.cloud(24, 0)))
    shape = np.multiply(grid.block_shape(12), grid.mesh_shape())
    phi, corners = np.zeros(shape), np.array([[(0, 0)], [(0, 1)], [(1, 0)], [(1, 1)]])
    for _ in range(20):
        first, part = np.divmod(rows[:, :2] - 0.5, 1)
        cells = tuple(np.moveaxis((first.astype(int) + corners) % shape, 2, 0))
        weights, charge = np.where(corners, part, 1 - part).prod(2), np.zeros(shape)
        np.add.at(charge, cells, pic.CHARGE * weights)
        for axis in range(2):
            before, after = np.roll(phi, 1, axis), np.roll(phi, -1, axis)
            rows[:, 2 + axis] += (weights * (before - after)[cells]).sum(0) / 2
            charge += before + after
        rows[:, :2] = (rows[:, :2] + rows[:, 2:4]) % shape
        phi = charge / (4 + pic.SCREENING)
    got = np.concatenate(comm.allgather(pic.PROGRAM.with_mpicoll(24, 0, None)(20)))
    np.testing.assert_allclose(got[got[:, -1].argsort()], rows, atol=1e-11)


@pytest.mark.ranks(1, 3)
def test_the_unstructured_product_equals_its_serial_form(comm):
    from mpicoll._bench.programs import unstructured

    columns, weights, x = (np.concatenate(comm.allgather(a)) for a in unstructured.graph(30, 0))
    for _ in range(4):
        x = (weights * x[columns]).sum(1)
    got = unstructured.PROGRAM.with_mpicoll(30, 0, None)(4)
    np.testing.assert_allclose(np.concatenate(comm.allgather(got)), x, atol=1e-13)


@pytest.mark.ranks(1, 3)
def test_the_compiled_loop_equals_its_serial_form(comm):
    from mpicoll._bench.programs import compiled_loop as loop

    u = np.concatenate(comm.allgather(loop.states(10, 0)))
    for _ in range(12):
        u += loop.DT * (u - u**3 + loop.COUPLING * (u.mean() - u))
    got = loop.PROGRAM.with_mpicoll(10, 0, None)(12)
    np.testing.assert_allclose(np.concatenate(comm.allgather(got)), u, atol=1e-13)


@pytest.mark.ranks(1, 3, 4)
def test_the_spectral_solver_equals_its_serial_form(comm):
    from mpicoll._bench.programs import spectral

    def cube(pencil):
        return np.moveaxis(whole(comm, np.moveaxis(pencil, 2, 0)), 0, 2)

    u, squares = cube(spectral.wave(5**3, 0)), np.fft.fftfreq(5, 1 / 5) ** 2
    propagator = np.exp(-1j * spectral.DT * sum(np.meshgrid(squares, squares, squares)))
    for _ in range(4):
        u = np.fft.ifftn(np.fft.fftn(u) * propagator)
        u *= 1 - 1j * spectral.DT * abs(u) ** 2
    np.testing.assert_allclose(cube(spectral.PROGRAM.with_mpicoll(5**3, 0, None)(4)), u, atol=1e-13)


@pytest.mark.ranks(1, 3)
def test_diffusion_equals_its_serial_form(comm):
    from mpicoll._bench.programs import diffusion

    u = np.concatenate(comm.allgather(diffusion.block(4**3, 0)))
    for _ in range(4):
        moved = [np.roll(u, move, (0, 1, 2)) for move in itertools.product((-1, 0, 1), repeat=3)]
        u = u + diffusion.RATE * (np.mean(moved, 0) - u)
    got = diffusion.PROGRAM.with_mpicoll(4**3, 0, None)(4)
    np.testing.assert_allclose(np.concatenate(comm.allgather(got)), u, rtol=1e-12)
