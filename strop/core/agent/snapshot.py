"""An agent's folder as a value: its files by relative path, addressed by their content."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

from strop.core.values import canonical, clip
from strop.errors import InputError, TooLargeError

MAX_FILES = 5_000
MAX_FILE_BYTES = 50 * 2**20
MAX_FOLDER_BYTES = 200 * 2**20
MAX_PATH_BYTES = 1_024
MAX_PATH_DEPTH = 64


@dataclass(frozen=True)
class File:
    content: bytes
    executable: bool = False

    @cached_property
    def hash(self) -> str:
        return hashlib.sha256(self.content).hexdigest()

    @property
    def binary(self) -> bool:
        return b"\0" in self.content

    @property
    def text(self) -> str:
        return self.content.decode("utf-8-sig", errors="replace")


Files: TypeAlias = Mapping[str, File]


def tree(files: Files) -> dict[str, tuple[str, bool]]:
    return {path: (file.hash, file.executable) for path, file in sorted(files.items())}


def snapshot_hash(files: Files) -> str:
    return hashlib.sha256(canonical(tree(files)).encode()).hexdigest()


def stays_inside(path: str) -> bool:
    """Whether this is a plain relative path, with forward slashes, that cannot leave its folder."""
    parts = path.split("/")
    return (
        path.isprintable()
        and "\\" not in path
        and all(part not in ("", ".", "..") and len(part.encode()) <= 255 for part in parts)
    )


def check_size(path: str, size: int, *, files: int, total: int) -> None:
    """Refuse a folder at the file that takes it past a limit, so that a reader can stop early."""
    if len(path.encode(errors="replace")) > MAX_PATH_BYTES or path.count("/") >= MAX_PATH_DEPTH:
        raise TooLargeError(
            f"{clip(path)!r} is too long. A path may have {MAX_PATH_DEPTH} parts and {MAX_PATH_BYTES:,} bytes."
        )
    if size > MAX_FILE_BYTES:
        raise TooLargeError(f"{path} is larger than {MAX_FILE_BYTES >> 20} MiB, the limit for one file.")
    if files > MAX_FILES or total > MAX_FOLDER_BYTES:
        raise TooLargeError(
            f"An agent's folder may hold {MAX_FILES:,} files and {MAX_FOLDER_BYTES >> 20} MiB. "
            "List what the agent does not need in .gitignore."
        )


def check_files(files: Files) -> None:
    total = 0
    for count, (path, file) in enumerate(files.items(), 1):
        if not stays_inside(path):
            raise InputError(f"{clip(path, 300)!r} is not a path inside the agent's folder.")
        total += len(file.content)
        check_size(path, len(file.content), files=count, total=total)
        parts = path.split("/")
        if any("/".join(parts[:end]) in files for end in range(1, len(parts))):
            raise InputError(f"{path!r} lies inside something that is a file.")
