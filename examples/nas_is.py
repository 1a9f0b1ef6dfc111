"""NAS IS, class S: a distributed integer sort, in which each key moves to the rank that owns it.

mpiexec -n 4 python examples/nas_is.py
"""

import sys

import numpy as np

import mpicoll

KEYS, KEY_LIMIT, ITERATIONS = 2**16, 2**11, 10
# In iteration t, NAS publishes how many keys are smaller than those at five positions.
PROBES = np.array([48427, 17148, 23627, 62548, 4431])
PUBLISHED_COUNTS = np.array([0, 18, 346, 64917, 65463])
CHANGE_PER_ITERATION = np.array([1, 1, 1, -1, -1])


def initial_keys(positions: np.ndarray) -> np.ndarray:
    """Each key sums four of NAS's random numbers, x <- 5^13 x mod 2^46."""
    seed, multiplier, modulus = 314159265, 5**13, 2**46
    state = seed * pow(multiplier, 4 * int(positions[0]), modulus) % modulus
    powers = np.full(4 * len(positions), multiplier, np.uint64).cumprod()  # may wrap: 2^46 | 2^64
    draws = state * powers % modulus / modulus
    return np.array(KEY_LIMIT / 4 * draws.reshape(-1, 4).sum(axis=1), np.int32)


def owner(keys: np.ndarray, mesh: mpicoll.DeviceMesh) -> np.ndarray:
    """Ranks own equal ranges of values, in order."""
    return keys.astype(np.int64) * mesh.size() // KEY_LIMIT


def sort(keys: np.ndarray, mesh: mpicoll.DeviceMesh) -> np.ndarray:
    """This rank's part of the sorted keys."""
    arrived, _counts = mpicoll.exchange(keys, owner(keys, mesh), mesh)
    return np.sort(arrived)


def count_smaller(wanted: np.ndarray, ordered: np.ndarray, mesh: mpicoll.DeviceMesh) -> np.ndarray:
    """Where each wanted key stands in the whole sorted sequence. Its owner knows."""
    on_lower_ranks = mpicoll.scan(len(ordered), "sum", mesh, exclusive=True)
    places = np.searchsorted(ordered, wanted) + on_lower_ranks
    is_own = owner(wanted, mesh) == mesh.get_rank()
    return mpicoll.all_reduce(np.where(is_own, places, 0), "sum", mesh).wait()


def main() -> int:
    mesh = mpicoll.init_device_mesh("cpu", (-1,))
    positions = np.arange(KEYS)[mesh.block_slice(KEYS)]
    keys = initial_keys(positions)

    passed = 0
    for t in range(1, ITERATIONS + 1):
        keys[positions == t] = t
        keys[positions == t + ITERATIONS] = KEY_LIMIT - t
        # Each probe's key is on one rank. The sum tells the others, while the sort goes on.
        wanted = mpicoll.all_reduce([keys[positions == at].sum() for at in PROBES], "sum", mesh)
        ordered = sort(keys, mesh)
        counts = count_smaller(wanted.wait(), ordered, mesh)
        passed += int(np.count_nonzero(counts == PUBLISHED_COUNTS + CHANGE_PER_ITERATION * t))

    checks = ITERATIONS * len(PROBES)
    if mesh.get_rank() == 0:
        print(f"NAS IS class S: {KEYS} keys on a line of {mesh.size()}")
        print("smaller keys in the last iteration:", counts.tolist())
        verdict = "VERIFIED" if passed == checks else "WRONG"
        print(f"{verdict}: {passed} of {checks} published counts are met", flush=True)
    mpicoll.barrier(mesh)  # a rank that exits with an error could end rank 0 before it has printed
    return 0 if passed == checks else 1


if __name__ == "__main__":
    sys.exit(main())
