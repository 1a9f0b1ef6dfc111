"""Native code, written in Numba.

The rest of the package imports only `loader` and `layout`. The other modules import Numba,
which takes about a second, so they are loaded only when a kernel is missing from the cache.
Kernels take and return 64-bit integers, use raw addresses, and run without the GIL.
"""
