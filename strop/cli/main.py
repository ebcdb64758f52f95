"""The `strop` command: its subcommands, and how it ends."""

import atexit
import gc
import io
import os
import sys
import time
from collections.abc import Iterator, Mapping
from importlib import import_module
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

import strop
from strop.cli.common import note
from strop.errors import InputError, StropError

# Each is a module of strop.cli and a function in it.
_PANELS = {
    "Start": ["demo.demo", "up_down.up", "up_down.down", "up_down.dashboard", "up_down.doctor"],
    "Run for a team": ["up_down.server", "up_down.worker"],
    "Write an agent": [
        "authoring.init",
        "authoring.check",
        "evaluate.eval_",
        "optimize.optimize",
        "authoring.register",
        "authoring.checkout",
        "serve_agent.serve",
    ],
    "Send feedback": [
        "feedback.feedback",
        "feedback.outcome",
        "feedback.import_",
        "feedback.export",
        "feedback.watch",
        "feedback.connect_",
    ],
    "Steer": [
        "control.improve",
        "control.propose",
        "tell.tell",
        "tell.introspect",
        "spot_checks.spot_check",
        "control.approve",
        "control.reject",
        "rubric.rubric",
        "control.promote",
        "control.rollback",
        "control.pause",
        "control.resume",
        "control.cap",
    ],
    "Look": [
        "status.status",
        "problems.problems",
        "status.versions",
        "status.diff",
        "status.report",
        "status.log",
        "records.runs",
        "records.cases",
        "records.skills",
    ],
    "Keep": [
        "admin.retention",
        "admin.forget",
        "admin.archive",
        "admin.unarchive",
        "admin.backup",
        "admin.restore",
    ],
    "Manage": ["admin.token"],
    "Debug": ["records.why", "records.rerun", "histories.history", "histories.replay"],
}
_PLACES = {
    place.split(".")[1].rstrip("_").replace("_", "-"): (panel, place)
    for panel, places in _PANELS.items()
    for place in places
}


class _Commands(Mapping[str, Any]):
    """A command is imported when it is asked for, so that none waits for the others to load."""

    def __getitem__(self, name: str) -> Any:
        panel, place = _PLACES[name]
        module, function = place.split(".")
        alone = typer.Typer(add_completion=False)
        alone.command(name, rich_help_panel=panel)(getattr(import_module(f"strop.cli.{module}"), function))
        return typer.main.get_command(alone)

    def __iter__(self) -> Iterator[str]:
        return iter(_PLACES)

    def __len__(self) -> int:
        return len(_PLACES)


class _Group(TyperGroup):
    def __init__(self, **options: Any) -> None:
        options["commands"] = _Commands()
        super().__init__(**options)


app = typer.Typer(cls=_Group, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"strop {strop.__version__}")
        raise typer.Exit


@app.callback()
def options(
    workspace: Annotated[str | None, typer.Option(help="Default: STROP_WORKSPACE, or else `default`.")] = None,
    _: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show Strop's version.")] = False,
) -> None:
    """Strop makes an AI agent better from its own feedback, and keeps it from getting worse.

    Example: strop demo
    """
    if workspace:
        os.environ["STROP_WORKSPACE"] = workspace


def main() -> None:
    gc.set_threshold(50_000)  # Imports make many objects and no garbage.
    atexit.register(gc.freeze)  # Nor need they be searched for any on the way out.
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="strop", obj=time.monotonic() - time.process_time())  # about when the command was given
    except StropError as error:
        note(str(error))
        sys.exit(2 if isinstance(error, InputError) else 1)
    except Exception as error:
        if os.environ.get("STROP_DEBUG"):
            raise
        note(f"Strop failed: {error or type(error).__name__}. STROP_DEBUG=1 shows where.")
        sys.exit(1)
