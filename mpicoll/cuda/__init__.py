"""CuPy arrays in the collectives. CuPy is imported when the first device array is passed."""

from mpicoll.cuda._binding import bind_device

__all__ = ["bind_device"]
