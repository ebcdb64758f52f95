"""Finding and reading the files of a watch, within what the operator allows."""

import fcntl
import glob
import os
import re
import signal
import stat
import sys
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from strop import allowances, folders
from strop.core.feedback import writes
from strop.errors import InputError
from strop.home import Home, cache_folder

MOST_FILES = 20_000
_WILDCARD = re.compile(r"[*?[]")
_DRAFT = re.compile(r"^[.#]|^~\$|~$|\.(?:tmp|temp|part|partial|crdownload|swp)(?:$|[.\d_-])", re.IGNORECASE)


class Content(NamedTuple):
    data: bytes
    stamp: str
    modified_ns: int
    open_for_writing: bool


def check(pattern: str) -> None:
    """Refuse what could never be read. Each file is checked again when it is, since links can change."""
    if not (pattern.startswith("/") and pattern.isprintable() and len(pattern.encode()) <= 2_000):
        raise InputError(f'Cannot watch {pattern[:200]!r}. Give a whole path where Strop runs: "/srv/results".')
    _allowed(pattern)


def _allowed(named: str) -> Path:
    path = Path(os.path.realpath(named))
    for own in (Home.current().path, cache_folder(), Path("/proc"), Path("/sys"), Path("/dev")):
        if path.is_relative_to(own.resolve()) and not (own.name == "dev" and path.is_relative_to("/dev/shm")):
            raise InputError(f"{named} is inside {own}, which Strop never watches.")
    if any(map(folders.is_secret_name, {*path.parts[1:], *Path(named).parts[1:]})):
        raise InputError(f"{named} is a place for secrets, which Strop never watches.")
    # Only the operator may start a watch, so no workspace has roots of its own.
    allowances.check_folder("", f"A watch on {named} would read a folder", path, "STROP_WATCH_ROOTS")
    return path


def scan(pattern: str) -> dict[str, str]:
    """Each file that the pattern names now, with a stamp that any write changes."""
    found = dict(islice(_files(pattern), MOST_FILES + 1))
    if len(found) > MOST_FILES:
        raise InputError(f"{pattern} names more than {MOST_FILES:,} files. Watch fewer, or move old ones away.")
    return found


def _files(pattern: str) -> Iterator[tuple[str, str]]:
    is_glob = bool(_WILDCARD.search(pattern)) and not os.path.lexists(pattern)
    for path in glob.iglob(pattern, recursive=True) if is_glob else [pattern]:  # noqa: PTH207 (skips hidden names)
        with suppress(OSError):
            status = os.stat(path)  # noqa: PTH116 (pathlib would double the cost of a scan)
            if stat.S_ISDIR(status.st_mode) and not is_glob:
                yield from _walk(path)
            elif stat.S_ISREG(status.st_mode) and not (is_glob and _passed_over(path.rpartition("/")[2])):
                yield _storable(path), _stamp(status)


def _walk(top: str) -> Iterator[tuple[str, str]]:
    waiting = [top]
    while waiting:
        with suppress(OSError), os.scandir(waiting.pop()) as entries:
            for entry in entries:
                with suppress(OSError):  # it may be gone already
                    if _passed_over(entry.name):
                        continue
                    if entry.is_dir(follow_symlinks=False):
                        waiting.append(entry.path)
                    elif entry.is_file():
                        yield _storable(entry.path), _stamp(entry.stat())


def _passed_over(name: str) -> bool:
    """Hidden files, and the drafts that programs rename once they are whole."""
    return _DRAFT.search(name) is not None


def _storable(path: str) -> str:
    """A name that is not UTF-8 becomes one that PostgreSQL takes, and is reported when it cannot be opened."""
    return path if path.isascii() else path.encode(errors="replace").decode()


def _stamp(status: os.stat_result) -> str:
    return f"{status.st_ino}:{status.st_size}:{status.st_mtime_ns}"


def read(named: str) -> Content:
    path = _allowed(named)
    try:
        with os.fdopen(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
            busy = _has_a_writer(file.fileno())
            data = file.read(writes.MOST_BYTES + 1) or b""
            status = os.fstat(file.fileno())
    except OSError as error:
        raise InputError(f"{named} cannot be read: {error.strerror}.") from None
    if len(data) > writes.MOST_BYTES:
        raise InputError(f"{named} is over {writes.MOST_BYTES >> 20} MiB. For many items, use `strop import`.")
    if folders.holds_a_key(data):
        raise InputError(f"{named} holds a private key, so it is not stored.")
    return Content(data, _stamp(status), status.st_mtime_ns, busy)


def _has_a_writer(descriptor: int) -> bool:
    """Linux refuses a read lease on a file that is open for writing. Where it cannot be asked, the answer is no."""
    if sys.platform == "linux":
        try:
            # A writer that comes during the lease raises a signal, and the default one would end this process.
            fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)
            fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
            fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)
        except OSError as error:
            return isinstance(error, BlockingIOError)
    return False
