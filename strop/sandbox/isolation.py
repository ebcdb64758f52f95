"""Finding the strongest isolation that starts on this machine."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from strop import programs
from strop.core.trial.isolation import KINDS, VARIABLE, Isolation, conclude, wanted
from strop.errors import StropError
from strop.sandbox import confine
from strop.sandbox.layout import Layout
from strop.sandbox.walls import Bubblewrap, Ends, Landlock, Seatbelt, Unconfined, View, Walls

_NAMESPACES_FIX = (
    "It needs user namespaces. On Ubuntu, set the sysctl kernel.apparmor_restrict_unprivileged_userns "
    "to 0; elsewhere, set user.max_user_namespaces above 0. In Docker, pass `--security-opt` for each "
    "of seccomp=unconfined, apparmor=unconfined and systempaths=unconfined."
)
_LANDLOCK_FIX = "It needs Linux 6.7 or later, with `landlock` among the kernel's `lsm=` modules."

# By the variable's value. A refusal is not kept, so that a fix needs no restart.
_found: dict[str, tuple[Isolation, Walls]] = {}


def probe() -> Isolation:
    """Which isolation is in force, and why no stronger one is. Blocks, and may install bubblewrap."""
    return _search()[0]


def walls() -> Walls:
    report, found = _search()
    if not found:
        raise StropError(report.summary)
    return found


def _search() -> tuple[Isolation, Walls | None]:
    forced = os.environ.get(VARIABLE, "").strip()
    if forced in _found:
        return _found[forced]
    failures = {}
    for name in wanted(forced, sys.platform):
        try:
            found = _STARTERS[name]()
        except StropError as error:
            failures[name] = str(error)
        else:
            _found[forced] = conclude(forced, sys.platform, name, failures), found
            return _found[forced]
    return conclude(forced, sys.platform, None, failures), None


def _bubblewrap() -> Walls:
    program = programs.find("bwrap")
    for found in (Bubblewrap(program, ("--disable-userns",)), Bubblewrap(program)):
        if not (fault := _fault_of(found)):
            return found
    raise StropError(f"It cannot start ({fault}). {_NAMESPACES_FIX}")


def _landlock() -> Walls:
    if os.uname().machine not in confine.MACHINES or sys.maxsize < 2**32:
        raise StropError(f"Strop's filter of system calls knows only {' and '.join(confine.MACHINES)}.")
    if (version := confine.abi()) < confine.OLDEST_ABI:
        raise StropError(f"The kernel offers {f'only version {version}' if version else 'none'}. {_LANDLOCK_FIX}")
    return _tried(Landlock(version))


def _tried(found: Walls) -> Walls:
    if fault := _fault_of(found):
        raise StropError(f"It cannot start ({fault}).")
    return found


_STARTERS: dict[str, Callable[[], Walls]] = dict(
    zip(KINDS, (_bubblewrap, _landlock, lambda: _tried(Seatbelt()), lambda: _tried(Unconfined())), strict=True)
)


def _fault_of(tried: Walls) -> str | None:
    """Run a program that does nothing, as a trial would."""
    layout = Layout()
    layout.add_system()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory())).resolve()
        (_, report), (gate, opener) = pipes = os.pipe(), os.pipe()
        for descriptor in (*pipes[0], *pipes[1]):
            stack.callback(os.close, descriptor)
        os.write(opener, b"\n")
        command = tried.command(View(("/bin/sh", "-c", ":"), {}, layout, folder), Ends(report, gate, folder))
        try:
            done = subprocess.run(
                command.words,
                env={},
                pass_fds=command.descriptors,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                start_new_session=True,
                timeout=60,
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            return getattr(error, "strerror", None) or "it hangs"
    return (done.stderr.decode(errors="replace").strip() or f"status {done.returncode}") if done.returncode else None
