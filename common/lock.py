"""Directory locks, which allow one writing process at a time."""

import os
import shutil
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from common.errors import UserError
from common.files import remove_partial_files

from filelock import FileLock, Timeout

LOCK_TIMEOUT_SECONDS = 3  # the children of a killed process hold its lock until they exit


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Create `directory` and hold its exclusive lock.

    The OS releases the lock however the process ends. On a file system without flock, the lock is
    the file's existence, and only a process on the same host can detect that its holder has died.
    """
    directory.mkdir(parents=True, exist_ok=True)
    lock = FileLock(directory / ".lock", timeout=LOCK_TIMEOUT_SECONDS)
    holder_path = directory / ".lock.holder"
    try:
        lock.acquire()
    except Timeout:
        holder = holder_path.read_text() if holder_path.exists() else "another process"
        raise UserError(
            f"{directory} is in use by {holder}; wait for it, stop it, or use another directory. "
            f"If that process has exited, delete {lock.lock_file}"
        ) from None
    try:
        holder_path.write_text(f"process {os.getpid()} on {socket.gethostname()}")
        remove_partial_files(directory)
        yield
    finally:
        holder_path.unlink(missing_ok=True)
        lock.release()


@contextmanager
def stage_directory(directory: Path) -> Iterator[Path]:
    """Yield a staging directory, whose files move to the empty `directory` on success.

    It is inside `directory`, which may be a mount point or a symbolic link.
    """
    require_empty(directory)
    with lock_directory(directory.resolve()):
        staging = directory / ".partial"
        try:
            require_empty(directory)  # again, now that no other process can write to it
            shutil.rmtree(staging, ignore_errors=True)  # left by a killed process
            staging.mkdir()
            yield staging
            for path in staging.iterdir():
                path.chmod(staging.stat().st_mode & 0o666)  # safetensors ignores the umask
                path.replace(directory / path.name)
        finally:
            shutil.rmtree(staging, ignore_errors=True)
            (directory / ".lock").unlink(missing_ok=True)


def require_empty(directory: Path) -> None:
    """Raise if `directory` holds anything but lost+found and `stage_directory`'s own files."""
    names = [path.name for path in directory.iterdir()] if directory.exists() else []
    if any(not name.startswith((".partial", ".lock", "lost+found")) for name in names):
        raise UserError(f"{directory} is not empty; choose another --out_dir")


def wait_until_unlocked(directory: Path) -> None:
    lock = FileLock(directory / ".lock")
    try:
        if directory.is_dir():
            lock.acquire(timeout=0)
    except Timeout:
        print(f"waiting for the process that is writing {directory}", flush=True)
        lock.acquire()
    lock.release()
