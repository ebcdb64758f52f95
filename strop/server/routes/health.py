"""The probes for a load balancer, and the route behind `strop doctor`."""

from fastapi import APIRouter, Request
from temporalio.client import WorkflowFailureError
from temporalio.service import RPCError

from strop.core.trial.isolation import Health
from strop.errors import StropError
from strop.server.context import Called
from strop.store import database

PATIENCE = 10
PROBE_PATIENCE = 4

router = APIRouter()


@router.get("/healthz")
async def healthz() -> dict[str, bool]:
    """This process is alive."""
    return {"ok": True}


@router.get("/readyz")
async def readyz(request: Request) -> dict[str, bool]:
    """This process can store feedback and serve versions. That takes PostgreSQL, but no worker and no Temporal."""
    if not await database.answers(request.app.state.services.pool, PROBE_PATIENCE):
        raise StropError("PostgreSQL does not answer.")
    return {"ok": True}


@router.get("/v1/health")
async def health(caller: Called) -> Health:
    """Which servers answer, and how a trial worker isolates what it runs."""
    found = Health(servers=dict.fromkeys(("api", "postgres", "temporal")))
    if not await database.answers(caller.pool, PATIENCE):
        found.servers["postgres"] = "It does not answer. See its log."
    try:
        missing = await caller.conductor.missing_worker()
        found.servers["worker"] = missing or "None answers. See its log, or start one: `strop up`, or `strop worker`."
        if not missing:
            found.isolation = await caller.conductor.isolation(PATIENCE)
            found.servers["worker"] = None
    except RPCError as error:
        found.servers["temporal"] = f"It does not answer: {error.message}"
    except (WorkflowFailureError, TimeoutError):
        pass  # Temporal lists a worker for minutes after it has died
    return found
