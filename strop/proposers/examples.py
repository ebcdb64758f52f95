"""The `examples` proposer: the agent's examples learn from corrections and confirmed answers."""

import asyncio

from strop.core.agent.manifest import Manifest
from strop.core.agent.snapshot import Files
from strop.core.propose import examples
from strop.proposers.base import Brief, NoPatchError, Patched


def targets(manifest: Manifest, files: Files) -> list[str]:
    """The example files that exist, then those that `may_change` names outright."""
    named = [glob for glob in manifest.may_change if glob.endswith(".jsonl") and not {"*", "?"} & set(glob)]
    paths = dict.fromkeys([*sorted(files), *named])
    return [path for path in paths if manifest.kind_of(path) == "examples" and path != manifest.cases]


async def propose(brief: Brief) -> Patched:
    path = targets(brief.manifest, brief.files)[0]
    limit = brief.manifest.limits.examples
    learned = await asyncio.to_thread(examples.learn, brief.files.get(path), path, brief.study, limit)
    if not learned:
        if any(case.expected is not None for case in brief.study):
            raise NoPatchError(f"{path} already holds what the study cases teach")
        raise NoPatchError("no feedback says what the right answer is: send `expected` with it")
    file, summary = learned
    return Patched({**brief.files, path: file}, f"{summary} from corrections and confirmed answers")
