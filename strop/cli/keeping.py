"""`strop retention`, `strop forget`, `strop archive` and `strop unarchive`."""

import re
import sys
from enum import StrEnum
from typing import Annotated

import typer

from strop.cli.common import AgentName, connect
from strop.cli.output import JsonFlag, emit, note, working
from strop.core.values import Json, counted
from strop.errors import InputError

_KINDS = {
    "runs": ("run", "runs"),
    "feedback": ("feedback item", "feedback items"),
    "cases": ("case", "cases"),
    "traces": ("trace", "traces"),
}


class Way(StrEnum):
    subject = "subject"
    author = "author"
    conversation = "conversation"


def retention(
    runs: Annotated[str | None, typer.Option(metavar="TIME", help='Such as 90d, or "forever".')] = None,
    feedback: Annotated[str | None, typer.Option(metavar="TIME", help="Likewise. Histories follow it too.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Show or set how long the workspace keeps runs and feedback. By default it keeps them for ever.

    Example: strop retention --runs 90d --feedback 365d
    """
    for time in (runs, feedback):
        if time and re.fullmatch(r"[\d.\s]+m\s*", time):  # a slip would delete nearly everything, and at once
            raise InputError(f"{time!r} would be minutes, not months. Write it in days, as in 180d, or in h or s.")
    with connect() as api:
        kept = api.retention() if runs is None and feedback is None else api.set_retention(runs=runs, feedback=feedback)
    said = {name: "for ever" if time == "forever" else f"for {time}" for name, time in kept.items()}
    text = f"Runs are kept {said['runs']}, and feedback {said['feedback']}."
    deleting = " Older ones begin to be deleted within a minute." if {runs, feedback} - {None, "forever"} else ""
    emit(as_json, kept, text + deleting)


def forget(
    subject: Annotated[
        str, typer.Argument(metavar="SUBJECT", help="A run's subject or conversation, or an author of feedback.")
    ],
    ways: Annotated[
        list[Way] | None, typer.Option("--as", help="What the name is, if it may be several people's. Repeatable.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only show what would be erased.")] = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Erase a subject's records from every agent of the workspace, and name the versions that still quote them.

    Example: strop forget customer-4711 --dry-run
    """
    if not subject:
        raise InputError("The name is empty. Give a run's subject or conversation, or an author of feedback.")
    with connect() as api:
        if dry_run or not yes:
            with working("Looking"):
                found = api.forget(subject, ways or (), dry_run=True)
            if dry_run or not (found["agents"] or found["traces"]):
                return emit(as_json, found, _described(found))
            note(_described(found))
            if not sys.stdin.isatty():
                raise InputError("Nothing was erased. This cannot be undone, so add --yes.")
            typer.confirm("This cannot be undone. Erase them?", abort=True, err=True)
        with working("Erasing"):
            erased = api.forget(subject, ways or ())
    return emit(as_json, erased, _described(erased))


def _described(erased: Json) -> str:
    left = [f"Other records have that name as their {way}, and stay: see `--as {way}`." for way in erased["left_as"]]
    if not (erased["agents"] or erased["traces"]):
        return "\n".join([f"The workspace {erased['workspace']} holds nothing of that subject.", *left])
    records = ", ".join(counted(erased[kind], *nouns) for kind, nouns in _KINDS.items() if erased[kind])
    where = f" from {', '.join(erased['agents'])}" if erased["agents"] else ""
    lines = [f"{'Would erase' if erased['dry_run'] else 'Erased'} {records or 'their signals'}{where}."]
    if erased["histories"]:
        lines[0] += f" So too the copies in {counted(erased['histories'], 'history', 'histories')}."
    if erased["matched_as"]:
        lines.append(f"The name matched as {' and '.join(erased['matched_as'])}.")
    lines += left
    if erased["versions"]:
        lines.append("Versions cannot change, and these quote the subject:")
        lines += [f"  {each['agent']} v{each['version']}: {', '.join(each['files'])}" for each in erased["versions"]]
        lines.append("To take that out of service: `strop checkout AGENT DIR`, edit the files, `strop register DIR`.")
    return "\n".join(lines)


def archive(
    agent: Annotated[str | None, typer.Argument(metavar="[AGENT]", help="Default: list the archived agents.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """End an agent's workflow and take it off the lists. Its records stay, and its live version is still served.

    Example: strop archive router
    """
    with connect() as api:
        if agent is None:
            names = api.archived_agents()
            return emit(as_json, names, "\n".join(names) or "No agent is archived.")
        with working("Archiving"):
            done = api.archive(agent)
    text = (
        f"{agent} is archived. Applications still get v{done['live_version']}, but their runs and feedback are "
        f"refused. `strop unarchive {agent}` brings it back."
    )
    return emit(as_json, done, text)


def unarchive(agent: AgentName, as_json: JsonFlag = False) -> None:
    """Bring an archived agent back.

    Example: strop unarchive router
    """
    with connect() as api:
        done = api.unarchive(agent)
    emit(
        as_json,
        done,
        f"{agent} is back, on v{done['live_version']}." if done["changed"] else f"{agent} is not archived.",
    )
