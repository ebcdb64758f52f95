"""Which servers a home runs, and on which ports."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from strop.errors import StropError
from strop.home import Home
from strop.workers import files
from strop.workers.ports import HOST, Reservations


@dataclass(frozen=True)
class Plan:
    """A port is None when that server is someone else's."""

    api: int
    temporal: int | None = None
    temporal_ui: int | None = None
    postgres: int | None = None
    worker: int = 0  # for its probes

    @classmethod
    def load(cls, home: Home) -> "Plan":
        return cls(**json.loads(_file(home).read_text()))

    def save(self, home: Home) -> None:
        files.write_private(_file(home), json.dumps(asdict(self)))


_USUAL = Plan(api=8720, temporal=7233, temporal_ui=8233)


def choose(home: Home, port: int | None, reserved: Reservations, *, temporal: bool, postgres: bool) -> Plan:
    """Prefer the home's previous ports, so that running clients find it again after a restart."""
    if port and not reserved.take(port):
        raise StropError(f"Port {port} on {HOST} is in use or not allowed. Choose another, or --port 0 for any.")
    try:
        preferred = [Plan.load(home)]
    except (FileNotFoundError, ValueError, TypeError):
        preferred = []
    if port != 0:
        preferred.append(_USUAL)
    return Plan(
        api=port or reserved.choose(plan.api for plan in preferred),
        temporal=reserved.choose(plan.temporal for plan in preferred) if temporal else None,
        temporal_ui=reserved.choose(plan.temporal_ui for plan in preferred) if temporal else None,
        postgres=reserved.choose(plan.postgres for plan in preferred) if postgres else None,
        worker=reserved.choose(plan.worker for plan in preferred),
    )


def _file(home: Home) -> Path:
    return files.run_folder(home) / "ports.json"
