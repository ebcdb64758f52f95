"""Writing feedback or cases to a file that imports back to the same items."""

import csv
import json
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from strop.core.feedback.importing.columns import MODELS, Kind
from strop.core.feedback.importing.sheets import AS_JSON, FURTHER, fits_a_cell, to_cell
from strop.core.feedback.importing.vendors import Row
from strop.errors import InputError

SUFFIXES = (".csv", ".tsv", ".xlsx", ".json", ".jsonl")
_SHEET_ROWS, _CELL_LENGTH = 1_048_576, 32_767


def write_items(path: Path, kind: Kind, items: Iterable[Row]) -> int:
    """Return how many there were. The file appears whole or not at all."""
    suffix, count = path.suffix.lower(), 0
    if suffix not in SUFFIXES:
        raise InputError(f"The format of {path} is not known. End its name in one of {', '.join(SUFFIXES)}.")

    def counted() -> Iterator[Row]:
        nonlocal count
        for item in items:
            count += 1
            # With every field named, no further field of a case is taken for one of them.
            yield dict.fromkeys(MODELS[kind].model_fields) | item if kind == "cases" else item

    try:
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=".strop-") as folder:
            draft = Path(folder, path.name)
            if suffix in (".json", ".jsonl"):
                _write_json(draft, counted(), array=suffix == ".json")
            elif suffix == ".xlsx":
                _write_workbook(draft, _table(kind, counted()))
            else:
                # The byte-order mark tells Excel that this is UTF-8.
                with draft.open("w", encoding="utf-8-sig", newline="") as file:
                    delimiter = "," if suffix == ".csv" else "\t"
                    csv.writer(file, delimiter=delimiter, quoting=csv.QUOTE_ALL).writerows(_table(kind, counted()))
            draft.replace(path)
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror}.") from None
    return count


def _write_json(path: Path, items: Iterable[Row], *, array: bool) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        file.write("[" if array else "")
        for place, item in enumerate(items):
            text = json.dumps(item, ensure_ascii=False)
            file.write(f"{',' if place else ''}\n{text}" if array else f"{text}\n")
        file.write("\n]\n" if array else "")


def _table(kind: Kind, items: Iterable[Row]) -> Iterator[list[str]]:
    """The header depends on every row, so the rows wait in a temporary file."""
    fields = list(MODELS[kind].model_fields)
    as_json: set[str] = set()
    with tempfile.TemporaryFile("w+", encoding="ascii") as waiting:
        for item in items:
            row = {name: item[name] for name in fields if item.get(name) is not None}
            if further := {name: value for name, value in item.items() if name not in fields}:
                row[FURTHER] = further
            as_json.update(name for name, value in row.items() if not fits_a_cell(name, value))
            waiting.write(json.dumps(row) + "\n")
        columns = [*fields, FURTHER] if FURTHER in as_json else fields
        yield [name + AS_JSON if name in as_json else name for name in columns]
        waiting.seek(0)
        for row in map(json.loads, waiting):
            yield [to_cell(row.get(name), as_json=name in as_json) for name in columns]


def _write_workbook(path: Path, rows: Iterable[list[str]]) -> None:
    from openpyxl import Workbook
    from openpyxl.cell import WriteOnlyCell

    book = Workbook(write_only=True)
    sheet = book.create_sheet()
    try:
        for number, row in enumerate(rows, 1):
            if number > _SHEET_ROWS or max(map(len, row)) > _CELL_LENGTH:
                raise InputError(
                    f"Row {number:,} does not fit a sheet, which holds {_SHEET_ROWS:,} rows and "
                    f"{_CELL_LENGTH:,} characters a cell. Export to CSV or JSON Lines."
                )
            cells = [WriteOnlyCell(sheet, text or None) for text in row]
            for cell in cells:
                if cell.value:
                    cell.data_type = "s"  # or the text "#N/A" would be written as an error
            sheet.append(cells)
    finally:
        book.save(path)  # which also removes openpyxl's temporary file
