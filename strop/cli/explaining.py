"""`strop why` and `strop rerun`."""

from typing import Annotated

import typer

from strop.cli.common import AgentName, Version, connect
from strop.cli.output import JsonFlag, emit, working


def why(
    agent: AgentName,
    place: Annotated[str, typer.Argument(metavar="FILE[:LINE]", help="A path in the agent's folder.")],
    version: Version = None,
    as_json: JsonFlag = False,
) -> None:
    """Name the version, the cycle and the feedback that put a line there.

    Without LINE, show the whole file with the version that brought each stretch.

    Example: strop why router examples.jsonl:12
    """
    with connect() as api:
        found = api.why(agent, place, version)
    emit(as_json, found, found["text"])


def rerun(
    run: Annotated[str, typer.Argument(metavar="RUN", help="The run's id.", show_default=False)],
    version: Version = None,
    agent: Annotated[str | None, typer.Option(metavar="NAME", help="Whose run, if several have this id.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Run a recorded input again in the sandbox, and show the difference.

    It runs on the live version unless you name another. Tools are answered from the recording, and no run is stored.

    Example: strop rerun ticket-4711 --version 2
    """
    with connect() as api, working("Running it again"):
        found = api.rerun(run, agent=agent, version=version)
    emit(as_json, found, found["text"])
