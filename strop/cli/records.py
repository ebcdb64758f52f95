"""Finding runs, and finding, fixing and retiring cases."""

from collections.abc import Callable
from typing import Annotated

import typer

from strop.cli.common import AgentName, connect, text_or_json, version_number
from strop.cli.output import JsonFlag, emit, table, working
from strop.core.values import Json, as_text, clip, storable
from strop.errors import InputError

Search = Annotated[str | None, typer.Option(metavar="TEXT", help="Only those that hold this text, in any case.")]
Key = Annotated[str | None, typer.Option(help="Only those with this key.")]
Limit = Annotated[int, typer.Option(min=1, help="How many to show.")]


def runs(
    agent: AgentName,
    search: Search = None,
    version: Annotated[int | None, typer.Option(metavar="N", parser=version_number, help="Only its runs.")] = None,
    crashed: Annotated[bool, typer.Option("--crashed", help="Only those that crashed.")] = False,
    key: Key = None,
    limit: Limit = 20,
    as_json: JsonFlag = False,
) -> None:
    """List the latest runs with their ids, newest first.

    Example: strop runs router --search refund
    """
    with connect() as api:
        found = _gather(api.runs, agent, limit, search=search, version=version, crashed=crashed or None, key=key)
    rows = [
        (
            run["id"],
            f"v{run['version']}",
            _cell(run["input"]),
            _cell(f"crashed: {run['error']}" if run["error"] else run["output"]),
        )
        for run in found
    ]
    emit(as_json, found, table([("RUN", "VERSION", "INPUT", "OUTPUT"), *rows]) if rows else "No run was found.")


def cases(
    agent: AgentName,
    case: Annotated[str | None, typer.Argument(metavar="[CASE]", help="The id of a case to change.")] = None,
    expected: Annotated[str | None, typer.Option(metavar="TEXT", help="The case's right answer.")] = None,
    expected_json: Annotated[str | None, typer.Option(metavar="JSON", help="The same, as JSON.")] = None,
    critical: Annotated[bool | None, typer.Option("--critical/--not-critical", help="Mark the case so.")] = None,
    retire: Annotated[bool | None, typer.Option("--retire/--restore", help="Stop or start using the case.")] = None,
    search: Search = None,
    retired: Annotated[bool, typer.Option("--retired", help="List the retired cases.")] = False,
    key: Key = None,
    limit: Limit = 20,
    as_json: JsonFlag = False,
) -> None:
    """List cases, newest first. With a case's id, fix, retire or restore it.

    Example: strop cases router 3f2a9c0d1b7e4a5f8c6d --expected billing
    """
    given = {"expected": expected, "critical": critical, "retired": retire}
    changes: dict[str, Json] = {name: value for name, value in given.items() if value is not None}
    if expected_json is not None:
        changes["expected"] = text_or_json("expected", expected, expected_json)
        try:
            storable(changes["expected"])
        except ValueError as error:
            raise InputError(f"--expected-json {error}.") from None
    if changes and not case:
        raise InputError(f"Name the case to change. `strop cases {agent}` lists their ids.")
    with connect() as api:
        if case:
            found = [api.change_case(agent, case, **changes)]
        else:
            found = _gather(api.cases, agent, limit, search=search, retired=retired, key=key)
    rows = [(each["id"], _standing(each), _cell(each["input"]), _cell(each["expected"])) for each in found]
    shown = table([("CASE", "SIDE", "INPUT", "EXPECTED"), *rows]) if rows else "No case was found."
    emit(as_json, found[0] if case else found, shown)


def _gather(ask: Callable[..., Json], agent: str, limit: int, **filters: Json) -> list[Json]:
    """Go on from page to page until there are enough, or no more."""
    found: list[Json] = []
    before = None
    with working("Searching"):
        while len(found) < limit:
            page = ask(agent, limit=min(limit - len(found), 200), before=before, **filters)
            found += page["items"]
            if (before := page["next"]) is None:
                break
    return found


def _standing(case: Json) -> str:
    marks = [name for name in ("critical", "retired") if case[name]]
    return ", ".join(["held out" if case["held_out"] else "study", *marks])


def _cell(value: Json) -> str:
    return "" if value is None else clip(" ".join(as_text(value).split()), 40)
