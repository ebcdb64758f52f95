"""Commands that work on an agent's folder."""

from pathlib import Path
from typing import Annotated

import typer

from strop.cli.common import AgentName, Folder, Version, connect
from strop.cli.output import JsonFlag, emit, working
from strop.core.agent.snapshot import Files
from strop.core.values import Json, counted


def init(folder: Folder = Path(), as_json: JsonFlag = False) -> None:
    """Write a small agent that works, to try Strop on or to make your own.

    Example: strop init my-agent
    """
    from strop.folders import write_folder
    from strop.starter import starter

    name, files = starter(folder.resolve().name)
    write_folder(folder, files)
    text = f"Wrote the agent {name} to {folder}. Next:\n  strop up --detach\n  strop register {folder}"
    emit(as_json, {"agent": name, "folder": str(folder), "files": sorted(files)}, text)


def check(folder: Folder = Path(), as_json: JsonFlag = False) -> None:
    """Validate an agent, start it in the sandbox, and run the first cases of its suite.

    With `models` in its manifest, one small call first tries the key and the default model.

    Example: strop check my-agent
    """
    files = _read(folder)
    with connect() as api, working("Trying the agent in the sandbox"):
        checked = api.check(files)
    lines = [
        f"{checked['agent']} is valid.",
        checked["model"],
        checked["tried"] and f"It passes {checked['passed']} of the first {counted(checked['tried'], 'case')}.",
        checked["judged"] and f"The judge agrees with {checked['agreed']} of {counted(checked['judged'], 'rating')}.",
    ]
    emit(as_json, checked, _with_notes("\n".join(filter(None, lines)), checked))


def register(
    folder: Folder = Path(),
    force: Annotated[bool, typer.Option("--force", help="Publish it even if it is as last registered.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Add an agent, or publish your own edits to it. They face no gate, and are rolled out by stages.

    Example: strop register my-agent
    """
    files = _read(folder)
    with connect() as api, working("Trying the agent in the sandbox"):
        done = api.register(files, force=force)
    text = f"{done['agent']} v{done['version']} is {'live' if done['live'] else 'not live yet'}." + (
        "" if done["changed"] else " Nothing changed."
    )
    emit(as_json, done, _with_notes(text, done))


def checkout(
    agent: AgentName,
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="Where to write the files.")],
    version: Version = None,
    proposal: Annotated[bool, typer.Option("--proposal", help="The waiting proposal, to edit and propose.")] = False,
    force: Annotated[bool, typer.Option("--force", help="Overwrite files that differ.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Write a version's files to a folder.

    Example: strop checkout router ./router-v2 --version 2
    """
    from strop.folders import write_folder

    with connect() as api:
        number, files = (None, api.proposal_files(agent)) if proposal else api.files(agent, version)
    write_folder(folder, files, overwrite=force)
    text = f"Wrote {agent} {f'v{number}' if number else 'as proposed'} to {folder}: {counted(len(files), 'file')}."
    emit(as_json, {"agent": agent, "version": number, "folder": str(folder), "files": sorted(files)}, text)


def _read(folder: Path) -> Files:
    """A wrong manifest is told at once, whether or not the server is up."""
    from strop.core.agent.manifest import manifest_of
    from strop.folders import read_folder

    files = read_folder(folder)
    manifest_of(files)
    return files


def _with_notes(text: str, result: Json) -> str:
    return "\n".join([text, *(f"Note: {note}" for note in result["notes"])])
