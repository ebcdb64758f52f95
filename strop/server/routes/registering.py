"""Routes that take an owner's folder: to check it, or to make it a version."""

import asyncio

from fastapi import APIRouter
from pydantic import BaseModel, ConfigDict

from strop import folders
from strop.core import messages as m
from strop.core.agent import wire
from strop.core.agent.manifest import Manifest, manifest_of
from strop.core.agent.patch import changes
from strop.core.agent.snapshot import Files
from strop.core.feedback.suite import read_suite
from strop.core.guard.kinds import graph, parameters
from strop.core.propose import examples
from strop.core.safety import keys
from strop.core.values import Json
from strop.errors import InputError
from strop.server.context import Called, Caller
from strop.server.routes import audit
from strop.store import agents, snapshots
from strop.telemetry import secrets

CASES_TO_CHECK = 20
ANNOUNCEMENT_LOOKS = 100

router = APIRouter(prefix="/v1")


class Folder(BaseModel):
    model_config = ConfigDict(extra="forbid")

    files: dict[str, Json]
    force: bool = False


class Registered(BaseModel):
    agent: str
    version: int
    changed: bool
    live: bool  # false while it waits to be announced
    notes: list[str]


class CheckReport(m.Checked):
    agent: str


def _refuse_secrets(files: Files) -> None:
    """The CLI leaves out files such as `.env`. Another client may not, and none looks inside the rest."""
    held = secrets.held()
    for path, file in files.items():
        if any(map(folders.is_secret_name, path.split("/"))):
            raise InputError(f"By its name, {path} holds secrets, and a version must hold none. Leave it out.")
        if found := keys.pasted(file.content, held):
            raise InputError(
                f"{path}, line {found.line}, holds what looks like {found.what}, so nothing was stored. A version is "
                "kept for good, and every client of the agent fetches it. Read the secret from a variable, or list "
                f"the file in .gitignore. If it is no secret, put `{keys.HARMLESS}` on that line."
            )


def _validated(files: Files) -> Manifest:
    manifest = manifest_of(files)
    _refuse_secrets(manifest.without_cases(files))
    if manifest.cases:
        read_suite(files[manifest.cases].content, manifest.cases)
    for path, file in manifest.without_cases(files).items():
        if manifest.kind_of(path) == "examples":
            examples.read(file, path)
        elif manifest.kind_of(path) == "graph":
            graph.validate(file, path, manifest)
    parameters.check_bounds(manifest, files)
    return manifest


async def _check(caller: Caller, files: Files, cases: int) -> tuple[m.CheckOrder, m.Checked]:
    manifest = await asyncio.to_thread(_validated, files)
    ref = m.Ref(workspace=caller.workspace, agent=manifest.name)
    order = m.CheckOrder(ref=ref, snapshot=await snapshots.save(caller.pool, ref.workspace, files), cases=cases)
    checked = await caller.conductor.check(order)
    if checked.problem:
        raise InputError(checked.problem)
    return order, checked


@router.post("/checks")
async def check(caller: Called, folder: Folder) -> CheckReport:
    """Validate a folder, start it in the sandbox, and run the first cases of its suite."""
    order, checked = await _check(caller, wire.unpack(folder.files), CASES_TO_CHECK)
    await audit.note(caller, "checked", f"checked a folder for {order.ref.agent} in the sandbox")
    return CheckReport(agent=order.ref.agent, **checked.model_dump())


@router.post("/agents")
async def register(caller: Called, folder: Folder) -> Registered:
    """Add an agent, or publish its owner's edits."""
    files = wire.unpack(folder.files)
    order, checked = await _check(caller, files, 0)
    ref, notes = order.ref, checked.notes
    before = await agents.records(caller.pool, ref)
    answer = await caller.conductor.ask(ref, m.Register(by=caller.name, snapshot=order.snapshot, force=folder.force))
    if not answer.changed and order.snapshot != before.live_snapshot:
        notes.append("The folder is as it was last registered. To put it in place of the live version, use --force.")
    elif answer.changed and (undone := await _learning_undone(caller, before, files)):
        notes.append(
            f"This replaces what Strop had learned in {', '.join(undone)}. To keep that, roll back, "
            f"run `strop checkout {ref.agent} DIR`, and make your edits there."
        )
    version = answer.announcing or answer.live_version
    if answer.announcing and answer.changed:  # otherwise the entry that publishes it names the caller
        await audit.note(caller, "registered", f"registered v{version}", agent=ref.agent)
    if answer.announcing and (why := await _held_up(caller, ref, version)):
        notes.append(f"v{version} goes live once it has been announced: {why}")
    live = (await agents.records(caller.pool, ref)).newest >= version
    return Registered(agent=ref.agent, version=version, changed=answer.changed, live=live, notes=notes)


async def _held_up(caller: Caller, ref: m.Ref, version: int) -> str | None:
    """Wait a little for the channels to be told. Return why the version is still not live, if it is not."""
    for _ in range(ANNOUNCEMENT_LOOKS):
        status = await caller.conductor.status(ref)
        if status.live_version >= version or not status.busy:
            break
        await asyncio.sleep(0.2)
    return None if status.live_version >= version else status.trouble or status.detail


async def _learning_undone(caller: Caller, before: m.Records, files: Files) -> list[str]:
    """Files that cycles have changed, and that the owner's folder still holds as they were."""
    if before.live_snapshot == before.registered_snapshot:
        return []
    registered = await snapshots.load(caller.pool, caller.workspace, before.registered_snapshot)
    live = await snapshots.load(caller.pool, caller.workspace, before.live_snapshot)
    return [change.path for change in changes(registered, live) if files.get(change.path) == change.before]
