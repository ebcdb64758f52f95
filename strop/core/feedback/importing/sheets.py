"""Items as the cells of a table and back, with nothing lost and no cell that runs as a formula."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence

from strop.core.feedback.importing.columns import Recogniser, plain
from strop.core.feedback.rows import Cells, unnamed_cell
from strop.core.values import Json, clip, storable
from strop.errors import InputError

AS_JSON = " (json)"  # ends the name of a column whose cells are JSON
FURTHER = "further fields"  # the column for what a case holds beyond Strop's own fields

# Text that has apostrophes there already gets one more, so that taking one off is always right.
_FORMULA = re.compile("'*[-=+@\uff0d\uff1d\uff0b\uff20]")
# What reading would change or skip, and what is a formula to a spreadsheet that splits at semicolons.
_FRAGILE = re.compile(r"^[\s\ufeff]|\s$|^```|[\x00-\x09\x0b-\x1f\ufffe\uffff]|;[\s\"]*[-=+@]|_x[0-9A-Fa-f]{4}_")
_TOTALS = ("total", "totals", "grandtotal", "sum", "average", "mean")
_FIGURE = re.compile(r"[-\d.,% ]+")
_ESCAPED = re.compile(r";|_(?=x[0-9A-Fa-f]{4}_)|[\ufffe\uffff]")


def fits_a_cell(field: str, value: Json) -> bool:
    """Whether plain text brings this value back. If not, its whole column is written as JSON."""
    if field in ("score", "critical"):
        return True
    return (
        isinstance(value, str)
        and value not in ("", field)
        and plain(value[:20]) not in _TOTALS
        and not _FRAGILE.search(value)
    )


def to_cell(value: Json, *, as_json: bool) -> str:
    if value is None:
        return ""
    if as_json or not isinstance(value, str):
        value = _ESCAPED.sub(lambda found: f"\\u{ord(found[0]):04x}", json.dumps(value, ensure_ascii=False))
    return f"'{value}" if _FORMULA.match(value) else str(value)


def likeness(recogniser: Recogniser) -> Callable[[list[str]], float]:
    """How much a row looks like the header. Width decides among rows that name as many fields."""

    def measure(cells: list[str]) -> float:
        fields = {recogniser.field_of(cell.removesuffix(AS_JSON)) for cell in cells if len(cell) < 200}
        return len(fields - {None}) + sum(map(bool, cells)) / 1e6

    return measure


def without_total(rows: Iterable[Cells], skipped: Callable[[], None]) -> Iterator[Cells]:
    """A last row that sums up the others would pass for one more rating."""
    before = last = None
    for row in rows:
        if last:
            yield last
        before, last = last, row
    if last:
        label, *figures = filled = [cell for cell in last[1] if cell]
        sparse = before and len(filled) < sum(map(bool, before[1]))
        if sparse and plain(label) in _TOTALS and figures and all(map(_FIGURE.fullmatch, figures)):
            skipped()
        else:
            yield last


def column_names(header: Sequence[str]) -> list[str]:
    names = [cell.removesuffix(AS_JSON) for cell in header]
    seen = set()
    for name in filter(None, names):
        if plain(name) in seen:
            raise InputError(f"The column `{name.lower()}` stands twice. Keep one.")
        seen.add(plain(name))
    return names


def to_record(header: Sequence[str], names: Sequence[str], cells: Sequence[str]) -> dict[str, Json]:
    """A row by column name. An empty cell is null."""
    record: dict[str, Json] = dict.fromkeys(filter(None, names))
    for index, cell in enumerate(cells):
        if not cell:
            continue
        if index >= len(names) or not names[index]:
            if index == 0 and cell.isdigit():  # the row numbers that pandas and R write
                continue
            raise InputError(unnamed_cell(cell, index))
        name = names[index]
        text = cell[1:] if cell[0] == "'" and _FORMULA.match(cell) else cell
        record[name] = text if name == header[index] else _from_json(text, header[index])
    return record


def _from_json(text: str, column: str) -> Json:
    try:
        return storable(json.loads(text))
    except (ValueError, RecursionError):
        raise InputError(f"{clip(text, 40)!r} in `{column}` is not JSON. Put text in double quotes there.") from None
