"""The whole deployment's metrics, for Prometheus and over OTLP. Any API process gives the same figures."""

import asyncio
import logging
from datetime import timedelta

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse
from temporalio.api.enums.v1 import TaskQueueType
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflowservice.v1 import DescribeTaskQueueRequest
from temporalio.client import Client
from temporalio.service import RPCError

from strop.core.messages import ERRAND_QUEUE, TASK_QUEUE, TRIAL_QUEUE
from strop.server.context import Called
from strop.store import counters
from strop.store.database import Pool
from strop.telemetry import settings
from strop.telemetry.metrics import METRICS, PROMETHEUS, Sample, as_prometheus

PATIENCE = timedelta(seconds=2)
_QUEUES = ((TASK_QUEUE, "workflow"), (TASK_QUEUE, "activity"), (TRIAL_QUEUE, "activity"), (ERRAND_QUEUE, "activity"))

router = APIRouter(prefix="")
log = logging.getLogger(settings.SCOPE)


@router.get("/metrics", response_class=PlainTextResponse)
async def metrics(caller: Called, request: Request) -> Response:
    """Prometheus's text format. The operator sees every workspace, unless `Strop-Workspace` names one."""
    everything = caller.is_operator and "strop-workspace" not in request.headers
    samples = await _read(caller.pool, caller.conductor.client, None if everything else caller.workspace)
    return Response(await asyncio.to_thread(as_prometheus, samples), media_type=PROMETHEUS)


async def keep_exporting(pool: Pool, client: Client) -> None:
    """Returns at once if no exporter is on. Of several API processes, one exports in each interval."""
    try:
        if not (protocol := settings.protocol("METRICS")):
            return
        from strop.telemetry.exporting import MetricSender

        interval, sender = settings.metric_interval(), MetricSender(protocol)
    except Exception as error:  # the SDK raises ValueError, OSError and more for variables that it cannot use
        log.error("Metrics are not exported. %s", error)
        return
    log.info("Metrics are exported over OTLP (%s).", protocol)
    while True:
        try:
            if turn := await counters.take_export(pool, interval):
                await sender.send(await _read(pool, client, None), *turn)
        except Exception as error:  # PostgreSQL may be restarting, and the totals lose nothing by it
            log.warning("Could not export the metrics, and will try again: %s", error)
        await asyncio.sleep(interval)


async def _read(pool: Pool, client: Client, workspace: str | None) -> list[Sample]:
    samples = await counters.read(pool, workspace)
    if workspace is not None:  # the task queues are shared, and so are no workspace's business
        return samples
    try:
        async with asyncio.timeout(PATIENCE.total_seconds()):
            queues = await asyncio.gather(*(_backlog(client, *queue) for queue in _QUEUES))
    except (RPCError, TimeoutError):
        queues = []
    return [*samples, *(each for queue in queues for each in queue), Sample(METRICS["temporal.up"], {}, bool(queues))]


async def _backlog(client: Client, queue: str, kind: str) -> list[Sample]:
    request = DescribeTaskQueueRequest(
        namespace=client.namespace,
        task_queue=TaskQueue(name=queue),
        task_queue_type=TaskQueueType.Value(f"TASK_QUEUE_TYPE_{kind.upper()}"),
        report_stats=True,
    )
    described = await client.workflow_service.describe_task_queue(request, timeout=PATIENCE)
    if not described.HasField("stats"):  # an older Temporal
        return []
    stats, labels = described.stats, {"queue": queue, "type": kind}
    return [
        Sample(METRICS["task_queue.backlog"], labels, stats.approximate_backlog_count),
        Sample(METRICS["task_queue.age"], labels, stats.approximate_backlog_age.ToTimedelta().total_seconds()),
    ]
