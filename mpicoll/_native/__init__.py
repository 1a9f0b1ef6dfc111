"""Native code and raw memory: the kernels, their cache, and the records that they share."""
