"""Compare every kernel's values with NumPy's, bit for bit.

Usage: python -m gpu.check_values                           on a GPU
       NUMBA_ENABLE_CUDASIM=1 python -m gpu.check_values    in Numba's simulator
"""

from __future__ import annotations

import sys
import warnings

from numba import cuda

from gpu.kernel_cases import all_cases, arguments, is_right


def main() -> int:
    simulated = cuda.jit.__module__.startswith("numba.cuda.simulator")
    # Integers are meant to wrap, and the grid is meant to be smaller than the arrays.
    warnings.filterwarnings("ignore", r"(overflow|invalid value) encountered|.*Grid size")
    cases = all_cases(every=61 if simulated else 1)
    compiled = {k: cuda.jit(k.signature)(k.function) for k in {case.kernel for case in cases}}
    failures = 0
    for case in cases:
        arrays = [cuda.to_device(array) for array in arguments(case)]
        # The simulator's threads fight for the GIL, which can stretch a long case to a minute.
        grid = (1, 1) if simulated and case.expected.size > 100 else (2, 3)
        compiled[case.kernel][grid](*arrays, *case.integers)
        if not is_right(case, arrays[0].copy_to_host()):
            print(f"{case.name}: wrong values")
            failures += 1
    place = "in the simulator" if simulated else "on the GPU"
    print(f"{len(cases)} cases of {len(compiled)} kernels ran {place}, {failures} failed")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
