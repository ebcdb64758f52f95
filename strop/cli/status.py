"""Commands that show an agent's status, versions, diffs, reports and log."""

from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from typing import Annotated

import typer

from strop.cli.common import AgentName, JsonFlag, Version, connect, emit, table, version_number
from strop.core.values import Json, clip, counted
from strop.errors import StropError

OfCycle = Annotated[int | None, typer.Option(min=1, help="Show this cycle's proposal.")]


def status(
    agent: Annotated[str | None, typer.Argument(metavar="[AGENT]", help="Default: every agent.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Show an agent's phase, what it waits for, and why.

    Example: strop status router
    """
    with connect() as api:
        if agent is not None:
            one, news = api.status(agent), list[str]()
            with suppress(StropError):  # a proposer's token may not read them, and a server of 0.1.0 has none
                news = [] if as_json else _problem_lines(agent, api.problems(agent))
            return emit(as_json, one, status_text(one, news))
        every = api.statuses()
    rows = [(s["agent"], s["phase"], f"v{s['live_version']}", _waits_for(s)) for s in every]
    none = "No agent yet. Write one with `strop init DIR`, and add it with `strop register DIR`."
    return emit(as_json, every, table([("AGENT", "PHASE", "LIVE", "WAITS FOR"), *rows]) if rows else none)


def _set_aside(status: Json) -> str:
    count = status["set_aside"]["count"]
    return f"{counted(count, 'feedback item')} cannot be read" if count else ""


def _problem_lines(agent: str, found: list[Json]) -> list[str]:
    """Each problem that has come back, and how many more are open."""
    lines = [
        f"Problem {each['id']} has come back in v{each['returned_in']}: see `strop problems {agent} {each['id']}`."
        for each in found
        if each["status"] == "returned"
    ]
    if count := sum(each["status"] == "open" for each in found):
        lines.append(f"It has {counted(count, 'open problem')}: see `strop problems {agent}`.")
    return lines


def _waits_for(status: Json) -> str:
    warnings = [f"warning: {warning.partition('. ')[0]}" for warning in status.get("warnings", [])]
    rubric = status.get("rubric_proposal") and "a better rubric is proposed"
    return "; ".join(filter(None, [status["trouble"] or status["detail"], _set_aside(status), rubric, *warnings]))


def status_text(status: Json, problems: Sequence[str] = ()) -> str:
    """One fact to a line: what is wrong, what the agent waits for, what serves, and then the record."""
    proposal, rejected, live, share = (status[key] for key in ("proposal", "rejected_signals", "live_version", "share"))
    traffic = f"v{live} is on {share}% of traffic; v{status['stable_version']} serves the rest."
    lines = [
        status["trouble"] and f"Trouble: {status['trouble']}",
        *(f"Warning: {warning}" for warning in status.get("warnings", [])),
        *problems,
        share < 100 and traffic,
        *status.get("facts", [status["detail"]]),  # a server of 0.1.0 sends no facts
        proposal and f"The evidence for proposal {proposal['snapshot'][:12]}: {proposal['reason']}.",
        status.get("rubric_proposal") and f"A better rubric is proposed: see `strop rubric {status['agent']}`.",
        share == 100 and f"v{live} serves all traffic.",
        status["last_outcome"] and f"Last outcome: {status['last_outcome']}",
        f"It has received {counted(status['feedback_total'], 'feedback item')}.",
        status["set_aside"]["count"] and f"{_set_aside(status)}.",
        *(f"  {item['id']!r}: {' '.join(item['reason'].split())}" for item in status["set_aside"]["items"][:5]),
        rejected["count"] and f"It rejected {counted(rejected['count'], 'item')} sent by signal.",
        *(f"  The last: {reason}" for reason in rejected["reasons"][-1:]),
    ]
    return "\n  ".join([f"{status['agent']} is {status['phase'].replace('_', ' ')}.", *filter(None, lines)])


def versions(agent: AgentName, as_json: JsonFlag = False) -> None:
    """List an agent's versions.

    Example: strop versions router
    """
    with connect() as api:
        found = api.versions(agent)
    rows = [
        (
            f"v{row['version']}",
            _local(row["created_at"]),
            f"cycle {row['cycle']}" if row["cycle"] else row["published_by"],
            ", ".join(mark for mark in ("live", "stable", "unproven", "reverted") if row[mark])
            + (f": {clip(row['revert_reason'])}" if row["reverted"] else ""),
        )
        for row in found
    ]
    emit(as_json, found, table([("VERSION", "PUBLISHED", "FROM", ""), *rows]))


def diff(
    agent: AgentName,
    old: Annotated[int | None, typer.Argument(metavar="[FROM]", parser=version_number, help="A version.")] = None,
    new: Annotated[int | None, typer.Argument(metavar="[TO]", parser=version_number, help="Default: live.")] = None,
    cycle: OfCycle = None,
    as_json: JsonFlag = False,
) -> None:
    """Show the waiting proposal's changes, or else the live version's, or those between two versions.

    Example: strop diff router 1 3
    """
    with connect() as api:
        found = api.diff(agent, old, new, cycle)
    emit(as_json, found, found["diff"].removesuffix("\n") or "No difference.")


def report(agent: AgentName, version: Version = None, cycle: OfCycle = None, as_json: JsonFlag = False) -> None:
    """Show what the waiting proposal, or else the live version, changes and on what evidence.

    Example: strop report router --version 2
    """
    with connect() as api:
        found = api.report(agent, version, cycle)
    emit(as_json, found, report_text(found))


def report_text(report: Json) -> str:
    return str(report.get("plain_text", report["text"]))  # a server of 0.1.0 sends only `text`


def log(
    agent: Annotated[str | None, typer.Argument(metavar="[AGENT]", help="Default: the whole workspace.")] = None,
    limit: Annotated[int, typer.Option(min=1, max=10_000, help="How many of the latest entries.")] = 200,
    as_json: JsonFlag = False,
) -> None:
    """Show what has happened to an agent or a workspace, and who did it.

    Example: strop log router --limit 20
    """
    with connect() as api:
        entries = api.log(agent, limit=limit)
    heads = table([(_local(e["at"]), *([] if agent else [e["agent"] or "-"]), e["by"], ".") for e in entries])
    lines = [
        head[:-1] + entry["text"].replace("\n", "\n" + " " * len(head[:-1]))
        for head, entry in zip(heads.split("\n"), entries, strict=False)
    ]
    emit(as_json, entries, "\n".join(line.rstrip() for line in "\n".join(lines).split("\n")))


def _local(time: str) -> str:
    return datetime.fromisoformat(time).astimezone().strftime("%Y-%m-%d %H:%M:%S")
