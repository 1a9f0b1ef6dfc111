"""What a call means: patterns, boxes and reduce ops. No MPI, and no Numba."""
