"""Native code, written in Numba.

These modules import Numba, which takes about a second, so only `loader` imports them, and only
when a kernel is missing from the cache. Kernels take and return 64-bit words, whose
meanings `_native.word_types` lets mypy tell apart.
"""
