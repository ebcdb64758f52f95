"""The built-in runner, for skills that have no `entry` or `command`."""

import asyncio
from collections.abc import Sequence

from strop.core.agent.manifest import Manifest
from strop.core.agent.skills import skills_of
from strop.core.agent.snapshot import File, Files
from strop.core.values import Json, as_text
from strop.errors import InputError
from strop.sandbox.jail import Jail
from strop.sandbox.runner import Program, Result, Runner
from strop.skills.finder import pick

_ENTRY = "strop_skill_runner.py"
ENTRY_FILES = {_ENTRY: File(b"from strop.skills.asking import answer\n")}


class SkillRunner(Runner):
    """Picks the skill out here, where the embedding model is. So a trial tries each version's descriptions too."""

    def __init__(self, jail: Jail, manifest: Manifest, files: Files) -> None:
        super().__init__(jail, Program(f"{_ENTRY}:answer"), manifest.trial.concurrency)
        self._skills = skills_of(manifest, files)
        if not self._skills:
            raise InputError('There is no skill to run: no Markdown file has the kind "skill" in [may_change].')
        self._files = files
        self._prompts = [files[path].text for path in sorted(files) if manifest.kind_of(path) == "prompt"]

    async def call(self, value: Json, run: str | None = None, tool_calls: Sequence[Json] = ()) -> Result:
        skill = await asyncio.to_thread(pick, self._skills, as_text(value))
        # The model has no tool with which to open the pages that a skill refers to.
        pages = [f"{path}:\n{self._files[path].text}" for path in skill.others if path.lower().endswith(".md")]
        instructions = "\n\n".join([*self._prompts, skill.body.strip() or skill.description, *pages])
        return await super().call({"instructions": instructions, "input": value}, run)
