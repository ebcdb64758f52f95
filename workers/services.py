"""The processes that make up a running home: how each is started, asked and stopped."""

import http.client
import os
import signal
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from strop import allowances
from strop.home import Home
from strop.workers import ports, postgres, processes, temporal
from strop.workers.plan import Plan


@dataclass(frozen=True)
class Service:
    name: str
    title: str
    command: list[str]
    folder: Path
    answers: Callable[[], bool]
    before_start: Callable[[], None] = lambda: None
    stop_signal: signal.Signals = signal.SIGTERM
    is_server: bool = False
    """Servers stop last, so that the worker and the API can finish what they are writing."""


def of(home: Home, plan: Plan) -> list[Service]:
    """Servers come first: when one is missing, it is the cause of the others' trouble."""
    services = []
    if plan.postgres:
        services.append(
            Service(
                "postgres",
                "PostgreSQL",
                postgres.command(home, plan.postgres),
                postgres.data_folder(home),
                answers=partial(postgres.answers, plan.postgres),
                before_start=partial(postgres.clear_stale_lock, home),
                stop_signal=signal.SIGINT,  # On SIGTERM it would wait for every client to leave.
                is_server=True,
            )
        )
    if plan.temporal and plan.temporal_ui:
        both = plan.temporal, plan.temporal_ui
        services.append(
            Service(
                "temporal",
                "Temporal",
                temporal.command(home, *both),
                temporal.data_folder(home),
                answers=lambda: all(map(ports.is_listening, both)),
                before_start=partial(temporal.prepare, home),
                is_server=True,
            )
        )
    worker = processes.python("strop.workers.worker", "--port", str(plan.worker))
    api = processes.python("strop.server", "--port", str(plan.api))
    return [
        *services,
        Service("worker", "The worker", worker, home.path, partial(_is_ready, plan.worker)),
        Service("api", "The API", api, home.path, partial(_is_ready, plan.api)),
    ]


def environment(home: Home, plan: Plan) -> dict[str, str]:
    """The caller's environment, with the way to this home's servers."""
    variables = allowances.ONE_USER | dict(os.environ, STROP_HOME=str(home.path), PYTHONUNBUFFERED="1")
    for name, value in variables.items():
        if value and name.startswith("TEMPORAL_") and name.endswith(("_PATH", "_FILE")):
            variables[name] = str(Path(value).absolute())  # The processes run in another directory.
    if plan.temporal:
        variables = temporal.pointed_at(plan.temporal, variables)
        variables["STROP_TEMPORAL_UI"] = f"http://{ports.HOST}:{plan.temporal_ui}"
    if plan.postgres:
        variables = postgres.without_settings(variables)
        variables["STROP_DATABASE_URL"] = postgres.url(home, plan.postgres)
    return variables


def _is_ready(port: int) -> bool:
    try:
        with closing(http.client.HTTPConnection(ports.HOST, port, timeout=5)) as connection:
            connection.request("GET", "/readyz")
            return connection.getresponse().status == 200
    except (OSError, http.client.HTTPException):
        return False
