"""The worker: runs the workflows, their activities, and the trials."""

import asyncio
import inspect
import logging
import os
import signal
import tempfile
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any

import psutil
from temporalio.client import Client
from temporalio.worker import Worker

from strop import connections
from strop.activities.conduct import Conduct
from strop.activities.errands import Errands
from strop.activities.observing import Observing
from strop.activities.records import Records
from strop.activities.routing import Routing
from strop.activities.talking import Talking
from strop.activities.trials import Trials
from strop.core.messages import TASK_QUEUE, TRIAL_QUEUE
from strop.home import Home
from strop.sandbox import isolation
from strop.sandbox.scratch import remove
from strop.steps.site import Site
from strop.workers import archivist
from strop.workflows.catalog import WORKFLOWS, workflow_runner

TRIALS_AT_ONCE = 16
CACHED_WORKFLOWS = 300  # any other is replayed from its history when it wakes
WORKFLOW_TASKS_AT_ONCE = 32  # each takes a thread


def _activities(*groups: object) -> list[Callable[..., Any]]:
    members = [member for group in groups for member in inspect.getmembers(group, inspect.ismethod)]
    return [method for name, method in members if not name.startswith("_")]


def workers(client: Client, site: Site, **options: Any) -> list[Worker]:
    options = {
        "interceptors": [Conduct(), Observing(site.pool)],
        "max_heartbeat_throttle_interval": timedelta(seconds=1),
        "max_cached_workflows": CACHED_WORKFLOWS,
        "max_concurrent_workflow_tasks": WORKFLOW_TASKS_AT_ONCE,
        **options,
    }
    return [
        Worker(
            client,
            task_queue=TASK_QUEUE,
            workflows=WORKFLOWS,
            activities=_activities(Records(site.pool), Routing(site.pool)),
            workflow_runner=workflow_runner(),
            sticky_queue_schedule_to_start_timeout=timedelta(seconds=1),
            graceful_shutdown_timeout=timedelta(seconds=2),
            **options,
        ),
        Worker(
            client,
            task_queue=TRIAL_QUEUE,
            activities=_activities(Trials(site), Errands(site), Talking(site)),
            max_concurrent_activities=TRIALS_AT_ONCE,
            **options,
        ),
    ]


def _own_scratch(home: Home) -> Path:
    """A folder for this process. Those of workers that were killed are cleared away."""
    home.scratch.mkdir(parents=True, exist_ok=True)
    for folder in home.scratch.iterdir():
        owner = folder.name.partition("-")[0]
        if not (owner.isdigit() and psutil.pid_exists(int(owner))):
            remove(folder)
    return Path(tempfile.mkdtemp(prefix=f"{os.getpid()}-", dir=home.scratch))


async def serve() -> None:
    pool, client = await asyncio.gather(connections.postgres(), connections.temporal())
    # With no sandbox it still starts: feedback, approvals and rollbacks need none.
    found = await asyncio.to_thread(isolation.probe)
    connections.log.log(logging.WARNING if found.refusal or found.caveat else logging.INFO, "%s", found.summary)
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    scratch = _own_scratch(Home.current())
    first, second = workers(client, Site(pool, scratch))
    try:
        async with archivist.archiving(client, pool), first, second:
            connections.settle()
            connections.log.info("The worker is ready.")
            await stop.wait()
    finally:
        pool.terminate()
        remove(scratch)


if __name__ == "__main__":
    connections.run(serve())
