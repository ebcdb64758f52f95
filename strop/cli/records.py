"""Commands that look into runs, cases and skills, and that explain a line or a run."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from strop.cli.common import AgentName, JsonFlag, Version, connect, emit, table, text_or_json, version_number, working
from strop.core.values import Json, as_text, clip, storable
from strop.errors import InputError

if TYPE_CHECKING:
    from strop.core.agent.skills import Skill

Search = Annotated[str | None, typer.Option(metavar="TEXT", help="Only those that hold this text, in any case.")]
Key = Annotated[str | None, typer.Option(help="Only those with this key.")]
Limit = Annotated[int, typer.Option(min=1, help="How many to show.")]


def runs(
    agent: AgentName,
    search: Search = None,
    version: Annotated[int | None, typer.Option(metavar="N", parser=version_number, help="Only its runs.")] = None,
    crashed: Annotated[bool, typer.Option("--crashed", help="Only those that crashed.")] = False,
    suspected: Annotated[bool, typer.Option("--suspected", help="Only those that a rule or the judge marked.")] = False,
    rated: Annotated[bool | None, typer.Option("--rated/--unrated", help="Only those with a rating, or none.")] = None,
    key: Key = None,
    limit: Limit = 20,
    as_json: JsonFlag = False,
) -> None:
    """List the latest runs with their ids, newest first.

    Example: strop runs router --search refund
    """
    marks = {"crashed": crashed or None, "suspected": suspected or None, "rated": rated}
    with connect() as api:
        found = _gather(api.runs, agent, limit, search=search, version=version, key=key, **marks)
    rows = [
        (
            run["id"],
            f"v{run['version']}",
            _cell(run["input"]),
            _cell(f"crashed: {run['error']}" if run["error"] else run["output"]),
            _cell(f"by a {by}: {run['suspected_because']}", 100) if (by := run.get("suspected")) else "",
        )
        for run in found
    ]
    heads = "RUN", "VERSION", "INPUT", "OUTPUT", "SUSPECTED" if any(row[-1] for row in rows) else ""
    emit(as_json, found, table([heads, *rows]) if rows else "No run was found.")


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


def _cell(value: Json, longest: int = 40) -> str:
    return "" if value is None else clip(" ".join(as_text(value).split()), longest)


def skills(
    _: Annotated[Literal["search"], typer.Argument(metavar="search", help="Rank the skills for a text.")],
    source: Annotated[str, typer.Argument(metavar="AGENT", help="An agent's name, or a folder such as ./skills.")],
    text: Annotated[str, typer.Argument(metavar="TEXT", help="A request, or a result.")],
    top: Annotated[int, typer.Option(min=1, help="How many to show.")] = 10,
    as_json: JsonFlag = False,
) -> None:
    """Show which skills are most relevant to a text, and whether that was found by meaning or by words.

    Example: strop skills search helpdesk "I was charged twice"
    """
    from strop.skills.ranking import rank

    if not text.strip():
        raise InputError("The text to search for is empty.")
    if not (library := read_skills(source)):
        raise InputError(f'{source} has no skill: a Markdown file, of the kind "skill" if there is a strop.toml.')
    with working("Ranking the skills"):
        ranking = rank(library, text)
    rows = [{"name": skill.name, "path": skill.path, "score": round(score, 3)} for skill, score in ranking.scored[:top]]
    shown = table([(f"{row['score']:.3f}", row["name"], row["path"]) for row in rows])
    data = {"method": ranking.method, "detail": ranking.detail, "skills": rows}
    emit(as_json, data, f"{shown}\nRanked by {ranking.how}.")


def read_skills(source: str) -> "list[Skill]":
    from strop.core.agent.manifest import MANIFEST, manifest_of
    from strop.core.agent.manifest_schema import NAME
    from strop.core.agent.skills import found_in, skills_of
    from strop.core.agent.snapshot import File, Files
    from strop.folders import read_folder

    folder = Path(source)
    files: Files
    if NAME.fullmatch(source):
        with connect() as api:
            files = api.files(source, None)[1]
    elif (folder / MANIFEST).is_file():
        files = read_folder(folder)
    elif folder.is_dir():
        pages = [path for path in folder.rglob("*.[mM][dD]") if path.is_file()]
        return found_in({path.relative_to(folder).as_posix(): File(path.read_bytes()) for path in pages})
    else:
        raise InputError(f"There is no folder {source}.")
    return skills_of(manifest_of(files), files)


def why(
    agent: AgentName,
    place: Annotated[str, typer.Argument(metavar="FILE[:LINE]", help="A path in the agent's folder.")],
    version: Version = None,
    as_json: JsonFlag = False,
) -> None:
    """Name the version, the cycle and the feedback that put a line there.

    Without LINE, show the whole file with the version that brought each stretch.

    Example: strop why router examples.jsonl:12
    """
    with connect() as api:
        found = api.why(agent, place, version)
    emit(as_json, found, found["text"])


def rerun(
    run: Annotated[str, typer.Argument(metavar="RUN", help="The run's id.", show_default=False)],
    version: Version = None,
    agent: Annotated[str | None, typer.Option(metavar="NAME", help="Whose run, if several have this id.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Run a recorded input again in the sandbox, and show the difference.

    It runs on the live version unless you name another. Tools are answered from the recording, and no run is stored.

    Example: strop rerun ticket-4711 --version 2
    """
    with connect() as api, working("Running it again"):
        found = api.rerun(run, agent=agent, version=version)
    emit(as_json, found, found["text"])
