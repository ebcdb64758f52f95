"""One round of scanning: the judge reads unrated runs, first some that a lottery picks, and then the marked ones."""

import asyncio

from strop.core.agent.manifest import Manifest
from strop.core.agent.snapshot import Files
from strop.core.diagnose import scanning
from strop.core.diagnose.model_replies import prose
from strop.core.trial.scoring import ScorerError
from strop.engine.judge import Judge
from strop.engine.ports import History, Model, Unrated
from strop.errors import BadRequestError

MOST_REFUSED = 20  # with none taken, after which the fault is not in the runs


async def scan(unrated: Unrated, history: History, model: Model, manifest: Manifest, live: int) -> int:
    """Return how many were read. Each reading is stored at once, so a round that fails can simply be begun again.

    A run that the server refuses, such as one too long for the model, is given up only if the server takes others.
    """
    judge, versions, files = Judge(model, manifest), await history.versions(), dict[int, Files]()
    refused: list[tuple[str, BadRequestError, bool]] = []
    graded: list[str] = []

    async def read(name: str, *, drawn: bool) -> None:
        if not (run := await unrated.run(name)):
            return
        version = run.version if run.version in versions else live
        if version not in files:
            files[version] = await history.files_of(version)
        try:
            grade = await judge.read_run(run, files[version])
        except ScorerError as error:  # it counts as read, or the same bad reply would be paid for each day
            await unrated.note(name, None, prose(str(error)), drawn=drawn)
        except BadRequestError as error:
            refused.append((name, error, drawn))
        else:
            graded.append(name)
            await unrated.note(name, grade.score, prose(grade.explanation), drawn=drawn)

    async def read_all(names: list[str], *, drawn: bool) -> int:
        size = manifest.trial.concurrency
        for start in range(0, len(names), size):
            # Calls that are under way are paid for, so one that fails does not cancel them.
            batch = (read(name, drawn=drawn) for name in names[start : start + size])
            for error in filter(None, await asyncio.gather(*batch, return_exceptions=True)):
                raise error
            if len(refused) >= MOST_REFUSED and not graded:
                raise refused[0][1]
        return len(names)

    left, by_lot = scanning.allowance(manifest.scan.runs_per_day if manifest.scan else 0, *await unrated.used())
    count = await read_all(await unrated.draw(by_lot), drawn=True)
    tried = {name for name, _, _ in refused}
    count += await read_all([name for name in await unrated.marked(left - count) if name not in tried], drawn=False)
    if refused and not graded:
        raise refused[0][1]
    for name, error, drawn in refused:
        await unrated.note(name, None, prose(str(error)), drawn=drawn)
    return count
