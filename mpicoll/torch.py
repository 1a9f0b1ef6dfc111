"""Importing this registers the torch.distributed backend "mpicoll", and prepares torch.compile.

It has no public names, and does not start MPI.
"""

from mpicoll._torch import gates as _gates
from mpicoll._torch.backend import group as _group
from mpicoll._torch.backend import patches as _patches
from mpicoll._torch.backend import rendezvous as _rendezvous
from mpicoll._torch.tensors.library import keep_from_dynamo as _keep_from_dynamo

__all__: list[str] = []

_group.register()
_patches.register()
_rendezvous.register()
if _gates.load_tracing() is None:  # else the first compilation reports the error
    _keep_from_dynamo(_group.Group)
