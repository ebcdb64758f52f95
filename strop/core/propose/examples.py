"""Learning rows of {"input", "output"} from corrections and confirmed answers."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from strop.core.agent.snapshot import File
from strop.core.feedback.cases import Case, case_id
from strop.core.feedback.rows import json_lines
from strop.core.text import decode
from strop.core.trial.scoring import same
from strop.core.values import Json, canonical, counted
from strop.errors import InputError


@dataclass(frozen=True)
class Row:
    input: Json
    output: Json
    line: str  # as it stands in the file, so that rows which stay do not show in a diff
    frozen: bool = False


def read(file: File | None, path: str) -> list[Row]:
    lines = decode(file.content, path).split("\n") if file else []
    rows, frozen = [], False
    for number, value in json_lines(lines, path):
        line = lines[number - 1]
        frozen = frozen or "strop:frozen" in line
        if not isinstance(value, dict) or not {"input", "output"} <= value.keys():
            raise InputError(f'{path}, line {number}: an example is {{"input": ..., "output": ...}}.')
        rows.append(Row(value["input"], value["output"], line, frozen))
        frozen = frozen and "strop:end" not in line
    return rows


def _line(row: dict[str, Json]) -> str:
    """A user's text must not end a line for any reader, nor start a frozen region."""
    line = json.dumps(row, ensure_ascii=False).replace("strop:", "strop\\u003a")
    return line.translate({code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)})


def learn(file: File | None, path: str, cases: Sequence[Case], limit: int) -> tuple[File, str] | None:
    """The file with what the cases teach, and a line on what changed. None if they teach nothing new."""
    old = read(file, path)
    lessons = {case.id: case for case in cases if case.expected is not None}
    rows: list[Row] = []
    seen: set[str] = set()
    done: Counter[str] = Counter()
    for row in old:
        name = case_id(row.input)
        case = lessons.get(name)
        if row.frozen:
            rows.append(row)
        elif name in seen:
            done["merged"] += 1
        elif case and not case.confirmed and not same(case.expected, row.output):
            rows.append(Row(row.input, case.expected, _line(json.loads(row.line) | {"output": case.expected})))
            done["corrected"] += 1
        else:
            rows.append(row)
        seen.add(name)
    for case in lessons.values():
        if case.id not in seen:
            rows.append(Row(case.input, case.expected, _line({"input": case.input, "output": case.expected})))

    kept = _pruned(rows, limit, {case.id for case in cases if case.complaint})
    done["added"] = sum(case_id(row.input) not in seen for row in kept)
    done["pruned"] = len(old) - done["merged"] + done["added"] - len(kept)
    if not done["added"] and not done["corrected"]:
        return None
    actions = [action for action in ("added", "corrected", "merged", "pruned") if done[action]]
    summary = ", ".join(f"{action} {counted(done[action], 'row')}" for action in actions)
    return File("".join(row.line + "\n" for row in kept).encode()), summary


def _pruned(rows: list[Row], limit: int, corrections: set[str]) -> list[Row]:
    """Keep each answer's best rows before any answer's lesser ones: corrections first, then the oldest."""
    if len(rows) <= limit:
        return rows
    plain = [case_id(row.input) not in corrections for row in rows]
    taken: Counter[str] = Counter()
    rank: dict[int, tuple[bool, int, bool]] = {}
    for index in sorted(range(len(rows)), key=plain.__getitem__):
        answer = canonical(rows[index].output)
        rank[index] = (not rows[index].frozen, taken[answer], plain[index])
        taken[answer] += 1
    keep = max(limit, sum(row.frozen for row in rows))
    return [rows[index] for index in sorted(sorted(rank, key=rank.__getitem__)[:keep])]
