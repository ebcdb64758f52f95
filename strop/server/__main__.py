"""The API's process."""

import argparse
import asyncio
import os
import socket

import uvicorn

from strop import connections
from strop.errors import StropError
from strop.home import Home
from strop.server import metrics
from strop.server.app import create
from strop.server.changes import Changes
from strop.server.conductor import Conductor
from strop.server.context import Services
from strop.server.observing import Observed
from strop.telemetry import lifetime, secrets


class Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, changes: Changes) -> None:
        super().__init__(config)
        self._changes = changes

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        connections.settle()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._changes.close()
        await super().shutdown(sockets)
        lifetime.stop()  # uvicorn goes on to end the process by the signal that it caught


async def serve(port: int) -> None:
    token = Home.current().token_file.read_text().strip()
    if not token:
        raise StropError("The file `token` in Strop's home is empty. Delete it, and run `strop up`.")
    secrets.hide(token)
    pool, client = await asyncio.gather(connections.postgres(), connections.temporal())
    conductor = Conductor(client, pool)
    services = Services(pool, conductor, token)
    config = uvicorn.Config(
        Observed(create(services)),
        host="127.0.0.1",
        port=port,
        access_log=False,
        log_config=None,
        log_level="warning",
        timeout_keep_alive=75,
        timeout_graceful_shutdown=2,
    )
    waking = asyncio.create_task(conductor.keep_waking())
    watching = asyncio.create_task(services.watcher.keep_watching(pool, conductor))
    listening = asyncio.create_task(services.changes.keep_listening(os.environ["STROP_DATABASE_URL"]))
    exporting = asyncio.create_task(metrics.keep_exporting(pool, client))
    try:
        await Server(config, services.changes).serve()
    finally:
        waking.cancel()
        watching.cancel()
        listening.cancel()
        exporting.cancel()
        pool.terminate()


if __name__ == "__main__":
    arguments = argparse.ArgumentParser(prog="python -m strop.server")
    arguments.add_argument("--port", type=int, required=True)
    connections.run(serve(arguments.parse_args().port))
