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
_LOCK_PATIENCE_SECONDS = 60
_ALSO_COMPILED = ("_tuning.py", "_model/arithmetic.py", "_model/lengths.py")


def fetch(symbol: str, target: str, build: Callable[[], bytes]) -> bytes:
    """The object code of `symbol` for `target`, built by one process if none is stored."""
    name = Path(_fingerprint(target), f"{symbol}.o")
    for root in _roots():
        if code := _read(root / name):
            return code
        if _make_writable(root / name.parent):
            with _locked(root / name.with_suffix(".lock")):
                if not (code := _read(root / name)):
                    code = build()
                    _write(root / name, code)
            return code
    return build()


def folder() -> Path | None:
    """Where new kernels are stored, if anywhere."""
    return next(filter(_make_writable, _roots()), None)


def _roots() -> Iterator[Path]:
    if chosen := _environment.text("MPICOLL_CACHE_DIR"):
        yield Path(chosen)
    else:
        home = Path(_environment.text("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
        if home.is_absolute():
            yield home / "mpicoll"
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
    digest = hashlib.sha256(f"{target} {sys.implementation.cache_tag}{sys.abiflags}".encode())
    native = Path(__file__).parent
    for source in (
        *sorted((*native.glob("*.py"), *native.glob("kernels/*.py"))),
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
def _locked(path: Path) -> Iterator[None]:
    """Keep ranks from compiling the same kernel side by side. Going without is only slower."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # some parallel file systems have no locks
            file = stack.enter_context(path.open("ab"))
            deadline = time.monotonic() + _LOCK_PATIENCE_SECONDS
            while time.monotonic() < deadline:
                with contextlib.suppress(BlockingIOError):
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                time.sleep(0.02)
        yield
