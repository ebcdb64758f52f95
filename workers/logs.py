"""One log file for each process."""

import shutil
from pathlib import Path

from strop.home import Home
from strop.telemetry.logs import readable

MAX_BYTES = 20_000_000


def path_of(home: Home, name: str) -> Path:
    return home.logs / f"{name}.log"


def rotate(path: Path) -> None:
    """Copy and truncate, because the writer keeps its file open."""
    if _size(path) > MAX_BYTES:
        shutil.copyfile(path, path.with_suffix(".log.1"))
        path.write_bytes(b"")


class Reader:
    """Reads what a log gains from now on, as lines for people."""

    def __init__(self, home: Home, name: str) -> None:
        self.path = path_of(home, name)
        self._position = _size(self.path)

    def new_lines(self) -> list[str]:
        size = _size(self.path)
        if size < self._position:
            self._position = 0
        if size == self._position:
            return []
        with self.path.open("rb") as file:
            file.seek(self._position)
            whole, newline, _ = file.read().rpartition(b"\n")
        self._position += len(whole + newline)
        return [part for line in whole.decode(errors="replace").splitlines() for part in readable(line).split("\n")]

    def tail(self) -> str:
        """The last few lines, worded to end an error message."""
        lines = [f"  {line[:400]}" for line in self.new_lines() if line.strip()][-12:]
        if not lines:
            return f"It wrote nothing to {self.path}."
        return "\n".join([f"The end of {self.path}:", *lines])


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except OSError:
        return 0
