"""Routes that ask something of an agent: register, improve, approve and the rest."""

import asyncio
from typing import Literal

from fastapi import APIRouter, HTTPException
from pydantic import BaseModel, ConfigDict, Field

from strop import folders
from strop.core import examples, keys, wire
from strop.core import messages as m
from strop.core.candidates import Sent
from strop.core.feedback import Prose
from strop.core.fields import Kind
from strop.core.kinds import graph, parameters
from strop.core.manifest import Manifest, manifest_of
from strop.core.patch import changes
from strop.core.snapshot import Files
from strop.core.suite import read_suite
from strop.core.values import Json, clip
from strop.errors import InputError
from strop.server import audit
from strop.server.context import About, Called, Caller, Subject
from strop.store import agents, intake, snapshots
from strop.store.database import transaction
from strop.store.workings import Workings
from strop.telemetry import secrets

CASES_TO_CHECK = 20
ANNOUNCEMENT_LOOKS = 100

router = APIRouter(prefix="/v1")

_REQUESTS = {
    "approve": m.Approve,
    "reject": m.Reject,
    "promote": m.Promote,
    "rollback": m.Rollback,
    "pause": m.Pause,
    "resume": m.Resume,
}


class Folder(BaseModel):
    model_config = ConfigDict(extra="forbid")

    files: dict[str, Json]
    force: bool = False


class Ask(BaseModel):
    model_config = ConfigDict(extra="forbid")

    reason: Prose = None
    cycle: int | None = Field(None, ge=1, lt=2**31)
    hash: str | None = Field(None, pattern="^[0-9a-f]{6,64}$")
    version: int | None = Field(None, ge=1, lt=2**31)
    all: bool = False


class Cap(BaseModel):
    model_config = ConfigDict(extra="forbid")

    auto: list[Kind] | None


class Improvement(BaseModel):
    model_config = ConfigDict(extra="forbid")

    files: dict[str, Json] | None = None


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


@router.get("/workspace")
async def workspace(caller: Called) -> Cap:
    """The most that any agent's `publish.auto` may allow. Null if there is no cap."""
    return Cap.model_validate({"auto": await agents.auto_cap(caller.pool, caller.workspace)})


@router.put("/workspace")
async def cap_workspace(caller: Called, cap: Cap) -> Cap:
    """Set the most that any agent's `publish.auto` may allow. Null lifts the cap."""
    async with transaction(caller.pool) as db:
        await agents.set_auto_cap(db, caller.workspace, cap.auto)
        did = f"set the workspace's cap on `publish.auto` to {'none' if cap.auto is None else cap.auto}"
        await audit.note(caller, "capped", did, db=db)
        for name in await agents.names(db, caller.workspace):
            await audit.note(caller, "capped", did, agent=name, db=db)
            await intake.request_wake(db, m.Ref(workspace=caller.workspace, agent=name))
    caller.conductor.outbox_filled()
    return cap


async def _learning_undone(caller: Caller, before: m.Records, files: Files) -> list[str]:
    """Files that cycles have changed, and that the owner's folder still holds as they were."""
    if before.live_snapshot == before.registered_snapshot:
        return []
    registered = await snapshots.load(caller.pool, caller.workspace, before.registered_snapshot)
    live = await snapshots.load(caller.pool, caller.workspace, before.live_snapshot)
    return [change.path for change in changes(registered, live) if files.get(change.path) == change.before]


@router.post("/agents/{agent}/cycles")
async def improve(about: About, body: Improvement | None = None) -> m.Answer:
    """Run a cycle now, or join the running one. With `files`, they are the proposal."""
    snapshot = None
    if body and body.files:
        snapshot = await snapshots.save(about.pool, about.workspace, wire.unpack(body.files))
    elif about.is_proposer:
        raise HTTPException(403, "A `propose` token may start a cycle only on a proposal of its own. Send `files`.")
    return await start_cycle(about, snapshot)


async def start_cycle(about: Subject, snapshot: str | None, *, edits: int | None = None) -> m.Answer:
    """What was sent is noted, so that it can be shown and edited even if a guard refuses it."""
    request = m.Improve(by=about.name, snapshot=snapshot, by_agent=about.is_proposer)
    answer = await about.conductor.ask(about.ref, request)
    if snapshot and answer.cycle:
        sent = Sent(snapshot=snapshot, base=answer.live_version, edits=edits)
        await Workings.of_cycle(about.pool, about.ref, answer.cycle).put(sent)
    return answer


@router.post("/agents/{agent}/{action}")
async def ask(
    about: About,
    action: Literal["approve", "reject", "promote", "rollback", "pause", "resume"],
    body: Ask | None = None,
) -> m.Answer:
    """Returns once all that follows from the request at once is done."""
    body = body or Ask()
    reason = clip(secrets.masked(body.reason or ""), 1_000)  # it goes into the history, the log and the announcements
    request = _REQUESTS[action](by=about.name, reason=reason, **body.model_dump(exclude={"reason"}))
    return await about.conductor.ask(about.ref, request)
