"""Replacing a checkpoint folder in one step, while others read it, write it, or die writing it.

Beside the folder lie hidden ones, named after a hash of its name so that any name fits: a `.partial` for each
save under way, and `.previous` between two renames. Writers take turns through a `.lock` file there. Readers
share a lock on the folder itself, for which they need not be able to write.
"""

import contextlib
import ctypes
import fcntl
import hashlib
import os
import re
import secrets
import shutil
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from jaxllm.checkpoint.ownership import RECORD, entries, saved_entries

RESERVED_NAME = re.compile(r"\.jaxllm-[0-9a-f]{16}\..*")
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2  # Linux's.


@contextlib.contextmanager
def reading(source: Any) -> Iterator[bool]:
    """Says whether `source` names a folder. If so, that holds one and the same checkpoint throughout."""
    with contextlib.ExitStack() as stack:
        held = None
        if isinstance(source, str | os.PathLike):
            folder = Path(os.path.realpath(os.path.expanduser(source)))
            held = _hold(folder, stack)
        try:
            yield held is not None
        finally:
            if held and not _still_at(folder, held):  # Not every file system locks between machines.
                raise OSError(f"{source} was replaced while it was being read; try again")


def _hold(folder: Path, stack: contextlib.ExitStack) -> os.stat_result | None:
    while True:
        if os.path.isdir(folder):
            with contextlib.suppress(FileNotFoundError):
                return stack.enter_context(_locked(folder, os.O_RDONLY, fcntl.LOCK_SH))
        elif os.path.exists(_beside(folder, "previous")) and not os.path.lexists(folder):
            with _write_lock(folder):
                _restore(folder)
        elif not os.path.isdir(folder):  # The second rename may have come since the first look.
            return None


@contextlib.contextmanager
def writing(target: Path) -> Iterator[Path]:
    """Waits for other saves to `target`, clears up after killed ones, and gives an empty folder to fill."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with _write_lock(target):
        _restore(target)
        _discard(_beside(target, "previous"), target)
        for left in list(target.parent.glob(_beside(target, "*.partial").name)):
            _discard(left, target)
        partial = _new_partial(target)
        partial.mkdir()
        try:
            if target.exists():  # A private folder stays private.
                shutil.copymode(target, partial)
            yield partial
        finally:
            _discard(partial, target)


def replace(target: Path, finished: Path, check: Callable[[], Any]) -> None:
    """Inside `writing`. The old checkpoint goes only once the new one is on the disk and in its place."""
    for name in (*entries(finished), "."):
        _flush(finished / name)
    previous = _beside(target, "previous")
    try:
        if not target.exists():
            finished.rename(target)
        else:
            with _locked(target, os.O_RDONLY, fcntl.LOCK_EX):
                check()  # Again, since writing can take minutes.
                if not _exchange(finished, target):
                    target.rename(previous)  # Fails for a bind mount, which can look like any folder.
                    finished.rename(target)
    except OSError as error:
        raise type(error)(f"{error}; the new checkpoint is in {_set_aside(finished, target)}") from None
    finally:
        _restore(target)
    _flush(target.parent)
    _discard(previous, target)


def _exchange(first: Path, second: Path) -> bool:
    """Swaps two folders atomically, if the system can: NFS cannot, for one."""
    renameat2 = getattr(ctypes.CDLL(None), "renameat2", None)
    arguments = _AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE
    return renameat2 is not None and renameat2(*arguments) == 0


def _restore(target: Path) -> None:
    """Undoes the first of two renames, if the second never came."""
    if (previous := _beside(target, "previous")).exists() and not (target.exists() and entries(target)):
        previous.rename(target)


def _discard(folder: Path, target: Path) -> None:
    """Deletes what a save wrote in a hidden folder, and brings anything else into view."""
    if not folder.exists():
        return
    folder = folder.rename(_new_partial(target))  # Half deleted, it must never become the target.
    saved = saved_entries(folder, unfinished=True)
    for name in sorted(reversed(saved), key=lambda name: name == RECORD):
        with contextlib.suppress(OSError):
            (os.rmdir if (folder / name).is_dir() else os.unlink)(folder / name)
    try:
        folder.rmdir()
    except OSError:
        kept = _set_aside(folder, target)
        warnings.warn(f"files that a save to {target} could not call its own are in {kept}", stacklevel=1)


def _set_aside(folder: Path, target: Path) -> Path:
    return folder.rename(target.with_name(f"{target.name[:50]}.kept-{secrets.token_hex(4)}"))


def _beside(target: Path, suffix: str) -> Path:
    return target.parent / f".jaxllm-{hashlib.sha256(os.fsencode(target.name)).hexdigest()[:16]}.{suffix}"


def _new_partial(target: Path) -> Path:
    """No two saves share one, even where locks do not work."""
    return _beside(target, f"{secrets.token_hex(4)}.partial")


@contextlib.contextmanager
def _write_lock(target: Path) -> Iterator[None]:
    with _locked(lock := _beside(target, "lock"), os.O_RDWR | os.O_CREAT, fcntl.LOCK_EX):
        try:
            yield
        finally:
            lock.unlink(missing_ok=True)


@contextlib.contextmanager
def _locked(path: Path, flags: int, operation: int) -> Iterator[os.stat_result]:
    """Locks what is at `path` once the wait is over, which may not be what was there before it."""
    while True:
        with contextlib.ExitStack() as stack:
            descriptor = os.open(path, flags, 0o666)
            stack.callback(os.close, descriptor)
            with contextlib.suppress(OSError):  # Some cluster file systems have no locks.
                fcntl.flock(descriptor, operation)
                stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # Or a forked child would keep it.
            if _still_at(path, held := os.fstat(descriptor)):
                yield held
                return


def _still_at(path: Path, held: os.stat_result) -> bool:
    try:
        return os.path.samestat(held, path.stat())
    except FileNotFoundError:
        return False


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
