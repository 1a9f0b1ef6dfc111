"""The exceptions that mpicoll raises once ranks are communicating."""


class CollectiveError(RuntimeError):
    """A collective cannot finish, for example because another rank has failed or exited.

    This is the base class of mpicoll's other exceptions.
    """

    __module__ = "mpicoll"
    _is_known = False  # whether the program has been told of its cause before


class CollectiveTimeout(CollectiveError):
    """A wait ran out of time. The collective is still pending, and you may wait for it again."""

    __module__ = "mpicoll"


class CollectiveMismatch(CollectiveError):
    """The ranks of a group made calls that do not fit together.

    They may differ in the function, the tag, the shape, the dtype or another argument.
    """

    __module__ = "mpicoll"


class CollectiveOverflow(CollectiveError, OverflowError):
    """A sum or product of Python's integers may not fit into int64."""


class OverflowMismatch(CollectiveOverflow, CollectiveMismatch):
    """The same, where only some ranks have such integers, so that the calls did not match."""


class LaunchError(CollectiveError):
    """The launcher started several tasks, but MPI did not connect them into one job."""

    __module__ = "mpicoll"


class MemoryErrorOnAllRanks(MemoryError):
    """They have agreed to raise it, and so are still in step."""
