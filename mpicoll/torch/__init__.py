"""Importing this makes the collectives traceable by torch.compile, and registers the
torch.distributed backend "mpicoll". It has no public names, and does not start MPI."""

from mpicoll.torch import _backend, _conversions, _rendezvous, _tracing

__all__: list[str] = []

_conversions.register()
_tracing.register()
_backend.register()
_rendezvous.register()
