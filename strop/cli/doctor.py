"""`strop doctor`: whether the servers answer, and how trials are isolated."""

import typer

from strop.cli.common import connect
from strop.cli.output import JsonFlag, emit, working
from strop.errors import StropError

_NAMES = {"api": "API", "postgres": "PostgreSQL", "temporal": "Temporal", "worker": "Worker"}


def doctor(as_json: JsonFlag = False) -> None:
    """Say whether the servers answer, which isolation the worker gives trials, and why none stronger.

    If no worker answers, the isolation is that of this machine. Exits with 1 unless trials can run.

    Example: strop doctor --json
    """
    from strop.core.trial.isolation import Health

    with working("Asking the worker"):
        try:
            with connect() as api:
                health = Health.model_validate(api.health())
        except StropError as error:
            health = Health(servers={"api": str(error)})
        found = health.isolation
        if not found:
            from strop.sandbox import isolation

            found = isolation.probe()
    ok = not any(health.servers.values()) and found.in_force is not None
    where = "worker" if health.isolation else "this machine"
    lines = [f"{_NAMES.get(name, name)}: {fault or 'answers.'}" for name, fault in health.servers.items()]
    lines += [
        "",
        "On the worker:" if health.isolation else "On this machine, for a worker started here:",
        found.summary,
    ]
    servers = {name: {"answers": not fault, "fault": fault} for name, fault in health.servers.items()}
    data = {"ok": ok, "servers": servers, "isolation": {**found.model_dump(), "probed_on": where}}
    emit(as_json, data, "\n".join(lines))
    if not ok:
        raise typer.Exit(1)
