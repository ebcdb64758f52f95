"""Looking into a library of skills."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from strop.cli.common import connect
from strop.cli.output import JsonFlag, emit, table, working
from strop.errors import InputError

if TYPE_CHECKING:
    from strop.core.agent.skills import Skill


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
    from strop.skills.finder import rank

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
    from strop.core.agent.fields import NAME
    from strop.core.agent.manifest import MANIFEST, manifest_of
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
