"""Compiled kernels on disk.

Numba's own cache needs Numba imported, which alone takes longer than a script may lose to
mpicoll, and its index files are not safe when many ranks write at once. Here each kernel is one
file of object code, put in place by a rename and checked against its digest when read.
"""

from __future__ import annotations

import contextlib
import fcntl
import functools
import hashlib
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from mpicoll import _environment

_DIGEST_BYTES = hashlib.sha256().digest_size
_PATIENCE_SECONDS = 120  # with a process that has been stopped while it compiled
_LONGEST_NAP_SECONDS = 0.25  # thousands of ranks may be asking one file server
_NOT_COMPILED = ("cache.py", "catalogue.py")
_ALSO_COMPILED = ("_tuning.py", "_model/arithmetic.py", "_model/lengths.py")

#: Whether this process uses the checked build, whose kernels assert what they rely on.
ASSERTS = _environment.flag("MPICOLL_ASSERTIONS", False)
#: Each hears of a kernel that is not stored, and whether this process is the one to compile it.
listeners: list[Callable[[bool], None]] = []


def fetch(
    symbol: str, target: str, build: Callable[[], bytes], meanwhile: Callable[[], object] = tuple
) -> bytes:
    """The object code of `symbol` for `target`, built by one process if none is stored.

    The others call `meanwhile`, and then wait for its file, and not each for its turn at the lock.
    """
    if code := fetch_unless_busy(symbol, target, build):
        return code
    meanwhile()
    start = time.monotonic()
    while not (code := fetch_unless_busy(symbol, target, build)):
        if (waited := time.monotonic() - start) > _PATIENCE_SECONDS:
            return build()
        time.sleep(min(0.02 + waited / 20, _LONGEST_NAP_SECONDS))
    return code


def fetch_unless_busy(symbol: str, target: str, build: Callable[[], bytes]) -> bytes | None:
    """None if another process is building it."""
    name = Path(_fingerprint(target), f"{symbol}.o")
    for root in _roots():
        if code := _read(root / name):
            return code
        if _make_writable(root / name.parent):
            with _lock(root / name.with_suffix(".lock")) as is_ours:
                if not (code := _read(root / name)):
                    _tell_listeners(is_ours)
                    if is_ours:
                        _write(root / name, code := build())
            return code
    _tell_listeners(True)
    return build()


def has(symbol: str, target: str) -> bool:
    return any(_read(root / _fingerprint(target) / f"{symbol}.o") for root in _roots_in_use())


def _roots_in_use() -> Iterator[Path]:
    for root in _roots():
        yield root
        if _make_writable(root):
            return


def _tell_listeners(is_compiling: bool) -> None:
    for listener in listeners:
        listener(is_compiling)


def folder() -> Path | None:
    """Where new kernels are stored, if anywhere."""
    return next(filter(_make_writable, _roots()), None)


def problem() -> str:
    """Why that is not where the user wants them, if it is not."""
    chosen, used = _chosen_root(), folder()
    if used == chosen or (used and not _environment.text("MPICOLL_CACHE_DIR")):
        return ""
    return (
        f"the kernel cache {chosen} is not writable, so jobs may compile their "
        "kernels anew; set MPICOLL_CACHE_DIR to a folder that all nodes can write"
    )


def _chosen_root() -> Path | None:
    caches = _environment.text("XDG_CACHE_HOME") or "~/.cache"
    return _environment.path("MPICOLL_CACHE_DIR", os.path.join(caches, "mpicoll"))


def _roots() -> Iterator[Path]:
    if (chosen := _chosen_root()) is None:
        return
    if chosen.is_absolute() or _environment.text("MPICOLL_CACHE_DIR"):  # a user may have no home
        yield chosen
    # Compute nodes often mount home read-only. Code is loaded from here, so it must be ours alone.
    try:
        scratch = Path(tempfile.gettempdir(), f"mpicoll-cache-{os.getuid()}")
        scratch.mkdir(mode=0o700, exist_ok=True)
        status = scratch.lstat()
    except OSError:
        return
    if status.st_uid == os.getuid() and not status.st_mode & 0o022:
        yield scratch


@functools.cache
def _fingerprint(target: str) -> str:
    """A name for everything that compiled code depends on."""
    build = f"{target} {sys.implementation.cache_tag}{sys.abiflags} {ASSERTS}"
    digest = hashlib.sha256(build.encode())
    native = Path(__file__).parent
    for source in (
        *sorted(path for path in native.glob("*.py") if path.name not in _NOT_COMPILED),
        *sorted(native.glob("kernels/*.py")),
        *(native.parent / name for name in _ALSO_COMPILED),
    ):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:20]


def _read(path: Path) -> bytes | None:
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    code = stored[_DIGEST_BYTES:]
    return code if hashlib.sha256(code).digest() == stored[:_DIGEST_BYTES] else None


def _write(path: Path, code: bytes) -> None:
    draft = path.with_suffix(f".{os.urandom(8).hex()}.tmp")
    try:
        draft.write_bytes(hashlib.sha256(code).digest() + code)
        draft.replace(path)
    except OSError:  # a full disk only costs the next run a compilation
        with contextlib.suppress(OSError):
            draft.unlink()


def _make_writable(folder: Path) -> bool:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError:
        return False
    return os.access(folder, os.W_OK)


@contextlib.contextmanager
def _lock(path: Path) -> Iterator[bool]:
    """Gives whether no other process has it. Going without a lock is only slower."""
    with contextlib.ExitStack() as stack:
        is_ours = True
        try:
            fcntl.flock(stack.enter_context(path.open("ab")), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:  # some parallel file systems have no locks
            is_ours = not isinstance(error, BlockingIOError)
        yield is_ours
