"""Opening a file to import, as text in any encoding or as a workbook."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from io import BufferedReader
from itertools import chain
from pathlib import Path

from strop.core.feedback.rows import Cells, first_line, json_rows, table
from strop.core.text import SAMPLE_BYTES, decode_lines
from strop.core.values import Json
from strop.errors import InputError

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_OLD_WORKBOOK = b"\xd0\xcf\x11\xe0"
_ARRAY = re.compile(rb"(?:\xef\xbb\xbf|\xff\xfe|\xfe\xff)?[\s\0]*\[[\s\0]*\{")


@dataclass(frozen=True)
class Opened:
    """A table has `cells`, and JSON has `values`."""

    format: str
    cells: Iterable[Cells] | None = None
    values: Iterable[tuple[int, Json]] = ()


@contextmanager
def _reading(path: Path) -> Iterator[BufferedReader]:
    try:
        with path.open("rb") as file:
            yield file
    except FileNotFoundError:
        raise InputError(f"There is no file {path}.") from None
    except IsADirectoryError:
        raise InputError(f"{path} is a folder. Name a file in it.") from None
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None


def read_lines(path: Path) -> Iterator[str]:
    """A text file's lines, without holding it in memory. A pipe works too."""
    with _reading(path) as file:
        if file.peek(4).startswith((b"PK\3\4", _OLD_WORKBOOK)):
            raise InputError(f"{path} is a workbook. Save its sheet as CSV.")
        yield from decode_lines(iter(lambda: file.read(SAMPLE_BYTES), b""), str(path))


@contextmanager
def opened(
    path: Path, likeness: Callable[[list[str]], float], sheet: str | None, progress: Callable[[float], None]
) -> Iterator[Opened]:
    """Tell the format by the content first, since exports are often misnamed. `progress` is told the share read."""

    def fit(head: list[list[str]]) -> float:
        return max(map(likeness, head), default=0)

    with _reading(path) as file:
        start, size = file.read(SAMPLE_BYTES), path.stat().st_size

        def rest() -> Iterator[bytes]:
            while chunk := file.read(SAMPLE_BYTES):
                if size and file.seekable():
                    progress(file.tell() / size)
                yield chunk

        if start.startswith(_OLD_WORKBOOK):
            raise InputError(f"{path} is an old or password-protected workbook. Save it as xlsx or as CSV.")
        if start.startswith(b"PK\3\4"):
            from strop.imports.workbook import sheet_rows  # here, since openpyxl is slow to import

            yield Opened("xlsx", sheet_rows(file, str(path), sheet, fit, progress))
            return
        if sheet:
            raise InputError(f"{path} is no workbook, so it has no sheets. Leave out --sheet.")
        # An array is often one line, however long.
        first, lines = first_line(decode_lines(chain([start], rest()), str(path), whole=not _ARRAY.match(start)))
        opens_as_json = first.startswith(("{", "```json")) or "".join(first[:100].split())[:2] in ("[", "[{", "[]")
        if opens_as_json or path.suffix.lower() in _JSON_SUFFIXES:
            yield Opened("JSON", values=json_rows(lines, str(path)))
        else:
            yield Opened("CSV or TSV", table(lines, str(path), fit))
