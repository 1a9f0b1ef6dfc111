"""The exceptions that mpicoll raises once ranks are communicating."""


class CollectiveError(RuntimeError):
    """A collective could not be completed."""

    __module__ = "mpicoll"
    _is_known = False  # whether the program has been told of its cause before


class CollectiveTimeout(CollectiveError):
    """A wait ran out of time. The collective is still pending and may be awaited again."""

    __module__ = "mpicoll"


class CollectiveMismatch(CollectiveError):
    """The ranks of a group made calls that do not belong to one collective."""

    __module__ = "mpicoll"


class CollectiveOverflow(CollectiveError, OverflowError):
    """A sum or product of Python's integers may not fit into int64."""


class OverflowMismatch(CollectiveOverflow, CollectiveMismatch):
    """The same, where only some ranks have such integers, so that the calls did not match."""


class LaunchError(CollectiveError):
    """The launcher started several tasks, but MPI did not connect them."""

    __module__ = "mpicoll"


class MemoryErrorOnAllRanks(MemoryError):
    """They have agreed to raise it, and so are still in step."""
