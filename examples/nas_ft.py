"""NAS FT, class S: a 3-D diffusion equation, solved with a pencil FFT on a 2-D mesh of ranks.

    mpiexec -n 4 python examples/nas_ft.py

A rank always holds whole lines along one axis, and a block of each of the other two:

    [z block, y block, all x]  <->  [z block, all y, x block]  <->  [all z, y block, x block]
"""

import sys

import numpy as np

import mpicoll

N, DIFFUSIVITY, TOLERANCE = 64, 1e-6, 1e-12
Z, Y, X = 0, 1, 2
PUBLISHED_CHECKSUMS = (
    554.6087004964 + 484.5363331978j,
    554.6385409189 + 486.5304269511j,
    554.6148406171 + 488.3910722336j,
    554.5423607415 + 490.1273169046j,
    554.4255039624 + 491.7475857993j,
    554.2683411902 + 493.2597244941j,
)


def transpose(u: np.ndarray, split: int, join: int, line: mpicoll.DeviceMesh) -> np.ndarray:
    """Share out the axis `split` among a line of the mesh, and make the axis `join` whole."""
    sizes = line.block_sizes(N)
    return mpicoll.all_to_all(u, split, join, line, split_sizes=sizes, concat_sizes=sizes).wait()


def forward(u: np.ndarray, mesh: mpicoll.DeviceMesh) -> np.ndarray:
    u = transpose(np.fft.fft(u, axis=X), X, Y, mesh["inner"])
    u = transpose(np.fft.fft(u, axis=Y), Y, Z, mesh["outer"])
    return np.fft.fft(u, axis=Z)


def backward(u: np.ndarray, mesh: mpicoll.DeviceMesh) -> np.ndarray:
    u = transpose(np.fft.ifft(u, axis=Z), Z, Y, mesh["outer"])
    u = transpose(np.fft.ifft(u, axis=Y), Y, X, mesh["inner"])
    return np.fft.ifft(u, axis=X)


def initial_field(planes: slice, rows: slice) -> np.ndarray:
    """NAS's random numbers, x <- 5^13 x mod 2^46. Each line jumps to its place in the stream."""
    seed, multiplier, modulus = 314159265, 5**13, 2**46
    lines = np.arange(N * N).reshape(N, N)[planes, rows]
    states = [seed * pow(multiplier, 2 * N * int(line), modulus) % modulus for line in lines.flat]
    powers = np.full(2 * N, multiplier, np.uint64).cumprod()  # wraps at a multiple of the modulus
    draws = np.array(states, np.uint64).reshape(*lines.shape, 1) * powers % modulus / modulus
    return np.asarray(draws).view(np.complex128)


def own_checksum(u: np.ndarray, planes: slice, rows: slice) -> complex:
    """The sum over those of NAS's 1024 sample points that this rank holds."""
    j = np.arange(1, 1025)
    z, y, x = 5 * j % N - planes.start, 3 * j % N - rows.start, j % N
    here = (z >= 0) & (z < u.shape[Z]) & (y >= 0) & (y < u.shape[Y])
    return complex(u[z[here], y[here], x[here]].sum())


def main() -> int:
    mesh = mpicoll.init_device_mesh("cpu", (-1, -1), mesh_dim_names=("outer", "inner"))
    outer, inner = mesh.block_slice(N, "outer"), mesh.block_slice(N, "inner")
    spectrum = forward(initial_field(outer, inner), mesh)

    k = np.fft.fftfreq(N, 1 / N)
    k_squared = k[:, None, None] ** 2 + k[outer, None] ** 2 + k[inner] ** 2
    checksums = []
    for step in range(1, len(PUBLISHED_CHECKSUMS) + 1):
        u = backward(spectrum * np.exp(-4 * DIFFUSIVITY * np.pi**2 * k_squared * step), mesh)
        # The next step does not need the sum, so nothing waits for it here.
        checksums.append(mpicoll.all_reduce(own_checksum(u, outer, inner), "sum", mesh))

    verified = np.allclose(mpicoll.wait_tensors(checksums), PUBLISHED_CHECKSUMS, TOLERANCE, 0)
    if mesh.get_rank() == 0:
        print(f"NAS FT class S: {N}^3 points on a {mesh.shape[0]} x {mesh.shape[1]} mesh")
        for step, checksum in enumerate(checksums, 1):
            print(f"step {step}: checksum {checksum:.10f}")
        print("VERIFIED" if verified else "WRONG", "against the published checksums", flush=True)
    mpicoll.barrier(mesh)  # a rank that exits with an error could end rank 0 before it has printed
    return 0 if verified else 1


if __name__ == "__main__":
    sys.exit(main())
