"""Installing Python packages and running `setup`, each in a sandbox, into an entry of the cache."""

import asyncio
import os
import shutil
import stat
import sys
import sysconfig
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from uv import find_uv_bin

from strop.core.agent.snapshot import Files
from strop.core.trial.recipes import PINS, InstallError, Packages
from strop.sandbox import indexes
from strop.sandbox.command import run_command
from strop.sandbox.jail import Jail, Limits
from strop.sandbox.layout import describe
from strop.sandbox.scratch import lay_out, remove

SECONDS = 600
LIMITS = Limits(memory_mb=8192, output_kb=65_536, processes=512, disk=False)

_OFFLINE = {"npm_config_offline": "true", "CARGO_NET_OFFLINE": "true", "GOPROXY": "off", "UV_OFFLINE": "1"}
_WHEELS_ONLY = "Until a person approves it, a patch gets wheels only, since building a package runs its code."
_NO_NETWORK = "For a patch it runs without the network, on what it fetched for the base version."


def lent_libraries() -> Sequence[Path]:
    """Where Strop's own dependencies are."""
    return [path for path in describe(Path(sys.executable)).libraries[1:] if path.is_dir()]


async def install(entry: Path, approved: Packages | None, patched: Packages | None = None) -> None:
    """Make `entry`/venv. A patch's packages go on top of the approved ones, which may have to be built."""
    venv, work, uv = entry / "venv", entry / "work", find_uv_bin()
    final = patched or approved
    assert final
    venv.mkdir()
    jail = _jail(work, Path(uv), *indexes.uv_files())
    env = {"XDG_CONFIG_HOME": str(indexes.config_folder()), "UV_CACHE_DIR": str(work / "home" / "uv")}
    env |= {"UV_PYTHON_DOWNLOADS": "never", "UV_NO_PROGRESS": "1", "NO_COLOR": "1"}
    jail = replace(jail, env={**jail.env, **env}, opened=[*jail.opened, venv], venv=venv)
    offline = replace(jail, network=False)
    failed = f"The packages in {final.source} cannot be installed."

    await _run(offline, [uv, "venv", "-q", "--no-project", "-p", os.path.realpath(sys.executable), str(venv)], failed)
    libraries = Path(sysconfig.get_path("purelib", "venv", {"base": str(venv)}))
    if final.uses_strop:  # Behind the agent's own, so that its versions win.
        (libraries / "~strop.pth").write_text("".join(f"{path}\n" for path in lent_libraries()))
    for packages, options in ((approved, []), (patched, ["--no-build", "--exact"])):
        if packages:
            remove(jail.folder)
            lay_out(packages.files, jail.folder)
            sources = {packages.source, *(path for path in packages.lists if path.endswith("pyproject.toml"))}
            argv = [uv, "pip", "install", "-q", "-p", str(venv), *options, *["-c", PINS] * (PINS in packages.lists)]
            argv += [f"--requirement={path}" for path in sorted(sources)]
            await _run(jail, argv, f"{failed} {_WHEELS_ONLY}" if options else failed)
    # uv would compile with the packages' `.pth` files running and the network on. A file that does not compile is
    # no fault: many packages ship one.
    compiling = ["python", "-I", "-S", "-m", "compileall", "-qq", str(libraries)]
    await run_command(offline, compiling, seconds=SECONDS, writable=True)
    await asyncio.to_thread(remove, work)


async def set_up(entry: Path, argv: Sequence[str], inputs: Files, agents: Jail, fetched: Path | None) -> None:
    """Run `setup` in `entry`/agent. For a patch, `fetched` is the base version's entry, and there is no network."""
    jail = replace(_jail(entry, *agents.shown), venv=agents.venv)
    lay_out(inputs, jail.folder)
    failed = f"`setup` ({' '.join(argv)}) fails."
    if fetched:
        await asyncio.to_thread(copy, fetched / "home", entry / "home")
        # Package managers find what they have cached by the registry's address.
        known = {name: value for name, value in jail.env.items() if name.lower() == "npm_config_registry"}
        env = {"HOME": jail.env["HOME"], "TMPDIR": jail.env["TMPDIR"], **_OFFLINE}
        env |= {name: value for name, value in known.items() if "@" not in value}
        jail, failed = replace(jail, env=env, shown=agents.shown, network=False), f"{failed} {_NO_NETWORK}"
    await _run(jail, argv, failed)
    for spent in ("tmp", "home") if fetched else ("tmp",):
        await asyncio.to_thread(remove, entry / spent)


def copy(source: Path, target: Path) -> None:
    """Copy what a program made: links as links, and no socket or pipe."""
    mode = source.lstat().st_mode
    if stat.S_ISDIR(mode):
        target.mkdir(exist_ok=True)
        for child in source.iterdir():
            copy(child, target / child.name)
    elif stat.S_ISLNK(mode) or stat.S_ISREG(mode):
        shutil.copy2(source, target, follow_symlinks=False)


def _jail(under: Path, *shown: Path) -> Jail:
    """Its home and temporary files are on disk, since downloads outgrow a trial's scratch space."""
    folder, home, temporary = under / "agent", under / "home", under / "tmp"
    for each in (folder, home, temporary):
        each.mkdir(parents=True)
    env, named = indexes.settings()
    env |= {"HOME": str(home), "TMPDIR": str(temporary)}
    return Jail(folder, LIMITS, env, shown=[*shown, *named], opened=[home, temporary], network=True)


async def _run(jail: Jail, argv: Sequence[str], failed: str) -> None:
    finished = await run_command(jail, argv, seconds=SECONDS, writable=True)
    if not finished.ok:
        raise InstallError(f"{failed}\n{indexes.redacted(finished.error)}")
