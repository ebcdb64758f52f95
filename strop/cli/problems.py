"""What goes wrong with an agent, how often, and what became of it."""

import textwrap
from typing import Annotated

import typer

from strop.cli.common import AgentName, JsonFlag, connect, emit, table
from strop.core.problems.views import RECENT_DAYS, Attempt, Detail, Listed, Share
from strop.core.values import clip, counted
from strop.errors import InputError

LONGEST_SUMMARY = 90
SHOWN_DAYS = 14
_RANGE = "A share is a range, since failures that are held out or not yet studied may belong to any problem."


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

    Example: strop problems router 3 --ignore "we do not handle refunds"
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
            text = f"Problem {number} is ignored. No cycle aims at it, and its failures are still counted."
        elif unignore:
            reply = api.unignore_problem(agent, number)
            text = f"Problem {number} is not ignored. It is {reply['status']}: {reply['detail']}."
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
        return f"{agent} has no known problem. A cycle's diagnosis adds them."
    columns: dict[str, list[object]] = {
        "#": [each.id for each in found],
        "status": [each.status + " (next)" * each.next for each in found],
        "severity": [each.severity for each in found],
        "failures": [f"{each.failures:,}" for each in found],
        "suspected": [each.suspected or "" for each in found],
        "reported share": [each.share.range if each.share else "" for each in found],
        "scanned share": [each.scan_share.range if each.scan_share else "" for each in found],
        "version": [f"v{n}" if (n := each.fixed_in or each.returned_in) else "" for each in found],
        "summary": [clip(" ".join(each.summary.split()), LONGEST_SUMMARY) for each in found],
    }
    shown = {name: cells for name, cells in columns.items() if any(cells)}
    lines = [table([list(shown), *zip(*shown.values(), strict=True)]), ""]
    lines += [f"Advice on {p.id}: {p.advice}" for p in found if p.advice and p.status in ("open", "returned")]
    if any("share" in name for name in shown):
        lines.append(f"Shares are of the last {RECENT_DAYS} days' runs. {_RANGE}")
    return "\n".join([*lines, f"`strop problems {agent} N` shows one in full."])


def _share(share: Share) -> str:
    return f"{share.range} of {counted(share.runs, 'run')}" + " drawn by the scan" * (share.basis == "scan")


def _attempt(attempt: Attempt) -> str:
    did = {True: "mends it", False: "does not mend it", None: "no trial could tell"}[attempt.mends]
    whose = f"cycle {attempt.cycle}" if attempt.cycle else "the owner's edit"
    fate = f"v{attempt.version}{', reverted' * attempt.reverted}" if attempt.version else attempt.state
    return f"{whose} ({fate}): {did}"


def _detail(problem: Detail) -> str:
    facts = {
        "Status": f"{problem.status}{' (next)' * problem.next}: {problem.detail}",
        "Severity": problem.severity,
        "Where": problem.where,
        "Advice": problem.advice,
        "Failures": f"{problem.failures:,}" + f", and {problem.suspected:,} suspected" * bool(problem.suspected),
        "Seen in": ", ".join(f"cycle {number}" for number in problem.seen_in[-10:]),
        "Regression": " ".join(name[:12] for name in problem.regression_cases),
    }
    days = [(day.day, *(_share(s) if s else "" for s in (day.share, day.scan_share))) for day in problem.days]
    examples = [
        f"{f'run {each.run}' if each.run else f'case {each.case[:12]}'}{' (suspected)' * each.suspected}\n"
        + "\n".join(
            f"  {name}: {clip(value, 200)!r}"
            for name in ("input", "output", "expected", "comment")
            if (value := getattr(each, name)) is not None
        )
        for each in problem.examples
    ]
    sections = {
        "Changes": "\n".join(map(_attempt, problem.attempts)),
        "Reported, by version": table([(f"v{v.version}", _share(v.share)) for v in problem.by_version if v.share]),
        "By day": table(days[-SHOWN_DAYS:]),
        "Examples": "\n".join(examples),
    }
    parts = [f"Problem {problem.id}: {problem.summary}", table([row for row in facts.items() if row[1]])]
    parts += [f"{title}:\n{textwrap.indent(text, '  ')}" for title, text in sections.items() if text]
    return "\n\n".join([*parts, *[_RANGE] * bool(days)])
