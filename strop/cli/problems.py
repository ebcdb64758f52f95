"""What goes wrong with an agent, how often, and what became of it."""

import textwrap
from typing import Annotated

import typer

from strop.cli.common import AgentName, JsonFlag, connect, emit, table
from strop.core.feedback.conversations import is_transcript, said
from strop.core.problems.views import RECENT_DAYS, Attempt, Detail, Example, Listed, Share
from strop.core.values import as_text, clip, counted
from strop.errors import InputError

LONGEST_SUMMARY = 90
LONGEST_TEXT = 200
SHOWN_DAYS = 14
SHOWN_TURNS = 4
_COUNTS = (
    "Counts change when a cycle studies new failures. The top of a share's range adds the failures that are in no "
    "problem, such as held-out ones."
)


def problems(
    agent: AgentName,
    number: Annotated[int | None, typer.Argument(metavar="[N]", min=1, help="One problem, in full.")] = None,
    ignore: Annotated[str | None, typer.Option(metavar="REASON", help="Spend nothing more on problem N.")] = None,
    unignore: Annotated[bool, typer.Option("--unignore", help="Stop ignoring it.")] = False,
    merge_into: Annotated[int | None, typer.Option(metavar="M", min=1, help="Make it part of problem M.")] = None,
    fix_next: Annotated[bool, typer.Option("--next", help="Have the next cycle aim at it first.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Show what goes wrong, how often, and what became of it.

    Example: strop problems router 1 --ignore "we do not handle refunds"
    """
    actions = (ignore is not None) + unignore + (merge_into is not None) + fix_next
    if actions > 1:
        raise InputError("Give only one of --ignore, --unignore, --merge-into and --next.")
    if actions and number is None:
        raise InputError(f"Say which problem, by its number. `strop problems {agent}` lists them.")
    with connect() as api:
        if number is None:
            found = api.problems(agent)
            return emit(as_json, found, _list(agent, [Listed.model_validate(each) for each in found]))
        if ignore is not None:
            reply = api.ignore_problem(agent, number, ignore)
            text = f"Problem {number} is ignored. No new cycle aims at it, and its failures are still counted."
            text += " Its regression cases are no longer run." * bool(reply["fixed_in"])
        elif unignore:
            reply = api.unignore_problem(agent, number)
            text = f"Problem {number} is not ignored. Its status: {_status(reply['status'], reply['detail'])}."
        elif merge_into is not None:
            reply = api.merge_problem(agent, number, merge_into)
            text = f"Problem {number} is now part of problem {merge_into}, which is {reply['status']}."
        elif fix_next:
            text = (reply := api.fix_problem_next(agent, number))["note"]
        else:
            text = _detail(Detail.model_validate(reply := api.problem(agent, number)))
    return emit(as_json, reply, text)


def _list(agent: str, found: list[Listed]) -> str:
    if not found:
        return f"{agent} has no known problem. Cycles find them: `strop improve {agent}` starts one now."
    columns: dict[str, list[object]] = {
        "#": [each.id for each in found],
        "status": [each.status + " (next)" * each.next for each in found],
        "severity": [each.severity for each in found],
        "failures": [f"{each.failures:,}" for each in found],
        "suspected": [each.suspected or "" for each in found],
        "reported share": [_known(each.share) for each in found],
        "scanned share": [_known(each.scan_share) for each in found],
        "version": [f"v{n}" if (n := each.fixed_in or each.returned_in) else "" for each in found],
        "summary": [clip(" ".join(each.summary.split()), LONGEST_SUMMARY) for each in found],
    }
    shown = {name: cells for name, cells in columns.items() if any(cells)}
    lines = [table([list(shown), *zip(*shown.values(), strict=True)]), ""]
    lines += [f"Advice on {p.id}: {p.advice}" for p in found if p.advice and p.status in ("open", "returned")]
    if any("share" in name for name in shown):
        lines.append(f"Shares are of the last {RECENT_DAYS} days' runs, on all versions.")
    return "\n".join([*lines, _COUNTS, f"`strop problems {agent} N` shows one in full, and whether a fix worked."])


def _known(share: Share | None) -> str:
    return share.range if share and share.at_most else ""


def _shares(rows: list[tuple[object, Share | None, Share | None]]) -> str:
    """Without a column that has no runs."""
    cells = [[name, *(f"{s.range} of {counted(s.runs, 'run')}" if s else "" for s in shares)] for name, *shares in rows]
    columns = zip(["", "reported", "suspected, in the scan's random part"], *cells, strict=True)
    return table([*zip(*(column for column in columns if any(column[1:])), strict=True)])


def _example(example: Example) -> str:
    """A conversation's last turns are those that matter."""
    turns = example.input if is_transcript(example.input) else []
    rows = [("…", counted(len(turns) - SHOWN_TURNS, "earlier message"))] * (len(turns) > SHOWN_TURNS)
    rows += [(turn.get("role", "item"), said(turn)) for turn in turns[-SHOWN_TURNS:]] or [("input", example.input)]
    rows += [(name, getattr(example, name)) for name in ("output", "expected", "comment")]
    name = f"run {example.run}" if example.run else f"case {example.case}"
    lines = [
        (" ".join(f"{label}:".split()), clip(" ".join(as_text(value).split()), LONGEST_TEXT))
        for label, value in rows
        if value is not None
    ]
    return f"{name}{' (suspected)' * example.suspected}\n{textwrap.indent(table(lines), '  ')}"


def _attempt(attempt: Attempt) -> str:
    failed = "does not mend it" if attempt.cycle else "brings it back"
    did = {True: "mends it", False: failed, None: "no trial could tell"}[attempt.mends]
    whose = f"cycle {attempt.cycle}" if attempt.cycle else "the owner's edit"
    fate = f"v{attempt.version}{', reverted' * attempt.reverted}" if attempt.version else attempt.state
    return f"{whose} ({fate}): {did}"


def _status(status: str, detail: str) -> str:
    return detail if detail.startswith(status) else f"{status}: {detail}"


def _detail(problem: Detail) -> str:
    facts = {
        "Status": _status(problem.status, problem.detail) + " (next)" * problem.next,
        "Severity": problem.severity,
        "Where": problem.where,
        "Advice": problem.advice,
        "Failures": f"{problem.failures:,}" + f", and {problem.suspected:,} suspected" * bool(problem.suspected),
        "Seen in": ", ".join(f"cycle {number}" for number in problem.seen_in[-10:]),
        "Regression": " ".join(problem.regression_cases),
    }
    sections = {
        "Changes": "\n".join(map(_attempt, problem.attempts)),
        "By version": _shares([(f"v{v.version}", v.share, v.scan_share) for v in problem.by_version if v.share]),
        "By day": _shares([(day.day, day.share, day.scan_share) for day in problem.days[-SHOWN_DAYS:]]),
        "Examples": "\n".join(map(_example, problem.examples)),
    }
    parts = [f"Problem {problem.id}: {problem.summary}", table([row for row in facts.items() if row[1]])]
    parts += [f"{title}:\n{textwrap.indent(text, '  ')}" for title, text in sections.items() if text]
    return "\n\n".join([*parts, _COUNTS])
