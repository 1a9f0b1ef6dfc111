"""Importing this registers the torch.distributed backend "mpicoll", and prepares torch.compile.

It has no public names, and does not start MPI.
"""

from mpicoll import _libraries
from mpicoll._tensors.library import keep_from_dynamo as _keep_from_dynamo
from mpicoll.torch import _group, _patches, _rendezvous

__all__: list[str] = []

_group.register()
_patches.register()
_rendezvous.register()
if _libraries.load_tracing() is None:  # else the first compilation reports the error
    _keep_from_dynamo(_group.Group)
