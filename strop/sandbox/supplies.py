"""Giving a sandbox its version's dependencies, and what its `setup` made."""

import asyncio
import os
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from strop.core.agent.manifest import MANIFEST, Manifest, parse_manifest
from strop.core.agent.snapshot import Files, snapshot_hash
from strop.core.trial import recipes
from strop.sandbox import installs
from strop.sandbox.jail import Jail
from strop.sandbox.shelf import Shelf


class Supplies:
    """The base version is its owner's, or approved. Any other is taken for a patch that no person has seen."""

    def __init__(self, workspace: str, base: Files) -> None:
        self._shelf = Shelf(workspace)
        self._manifest = parse_manifest(base[MANIFEST].content)
        self._base = self._manifest.without_cases(base)
        self._published = [self._base]

    def trust(self, files: Files) -> None:
        """Treat another published version as the base is treated."""
        self._published.append(
            parse_manifest(files[MANIFEST].content).without_cases(self._manifest.without_cases(files))
        )

    async def furnish(self, jail: Jail, files: Files) -> Jail:
        """`jail.folder` holds `files`. Raises InstallError."""
        approved = files in self._published
        manifest = parse_manifest(files[MANIFEST].content) if approved else self._manifest
        jail = await self._with_packages(jail, manifest, files, approved)
        if not manifest.setup:
            return jail
        inputs = recipes.setup_inputs(manifest, files)
        built = await self._set_up(jail, manifest, inputs, approved) / "agent"
        try:
            made = await asyncio.to_thread(lambda: frozenset(_bring(built, jail.folder, inputs, "")))
        except (OSError, RecursionError) as error:
            raise recipes.InstallError(f"What `setup` made cannot be copied: {error}") from None
        return replace(jail, shown=[*jail.shown, built], made=made)

    async def _with_packages(self, jail: Jail, manifest: Manifest, files: Files, approved: bool) -> Jail:
        wanted = recipes.packages(manifest, files)
        if not wanted:
            return jail
        base = wanted if approved else recipes.packages(manifest, self._base)
        lent = await asyncio.to_thread(installs.lent_libraries) if wanted.uses_strop else []
        python = f"{os.path.realpath(sys.executable)} {sys.version} {lent}"
        if base and base.key == wanted.key:
            key = f"{python} {wanted.key}"
            entry = await self._shelf.get(key, lambda at: installs.install(at, wanted), approved=True)
        else:
            recipes.check_unapproved(base, wanted)
            key = f"{python} {base and base.key} {wanted.key}"
            entry = await self._shelf.get(key, lambda at: installs.install(at, base, wanted), approved=False)
        return replace(jail, venv=entry / "venv", shown=[*jail.shown, *lent])

    async def _set_up(self, jail: Jail, manifest: Manifest, inputs: Files, approved: bool) -> Path:
        argv, fetched = manifest.setup or [], None
        key = f"{argv} {jail.venv} {snapshot_hash(inputs)}"
        if found := self._shelf.find(key, approved=True):
            return found
        if not approved:
            base = await self._with_packages(Jail(jail.folder), manifest, self._base, approved=True)
            base_inputs = recipes.setup_inputs(manifest, self._base)
            fetched = await self._set_up(base, manifest, base_inputs, approved=True)
            if (base_inputs, base.venv) == (inputs, jail.venv):
                return fetched
        return await self._shelf.get(
            key, lambda at: installs.set_up(at, argv, inputs, jail, fetched), approved=approved
        )


def _bring(built: Path, folder: Path, inputs: Files, prefix: str) -> Iterator[str]:
    """Put what `setup` added into the agent's folder, and name it. The version's own files always win.

    Copies, because built code looks for its prompts beside its real path. Packages do not, and are many.
    """
    for source in built.iterdir():
        name, target = prefix + source.name, folder / source.name
        is_folder = source.is_dir() and not source.is_symlink()
        if is_folder and target.is_dir():
            yield from _bring(source, target, inputs, f"{name}/")
        elif name not in inputs and not target.exists():
            if is_folder and source.name == "node_modules":
                target.symlink_to(source)
            else:
                installs.copy(source, target)
            yield name
