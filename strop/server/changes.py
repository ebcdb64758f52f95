"""Hearing of changes to routing and watches from PostgreSQL, on one connection however many clients wait for them."""

import asyncio
import logging
from collections.abc import Callable

import asyncpg

from strop.core.messages import Ref
from strop.store import agents, watches

RETRY = 0.25
PULSE = 10  # a connection that was cut without a word is found out by using it

log = logging.getLogger("strop")


class Changes:
    def __init__(self) -> None:
        self.closed = False
        self._next: dict[str, asyncio.Event] = {}

    def next(self, ref: Ref) -> asyncio.Event:
        """Set once the agent's routing may have changed. Take it before reading the routing."""
        return self._next.setdefault(ref.workflow_id, asyncio.Event())

    def close(self) -> None:
        """Let every waiting client go, so that none holds up a shutdown."""
        self.closed = True
        self._wake_all()

    async def keep_listening(self, url: str, watches_changed: Callable[[], None]) -> None:
        complained = False
        while True:
            try:
                await self._listen(url, watches_changed)
                complained = False
            except Exception as error:  # PostgreSQL may be restarting
                if not complained:
                    log.warning("Could not listen for routing changes, and will try again: %s", error)
                complained = True
            await asyncio.sleep(RETRY)

    async def _listen(self, url: str, watches_changed: Callable[[], None]) -> None:
        connection = await asyncpg.connect(url, timeout=PULSE)
        lost = asyncio.Event()
        try:
            connection.add_termination_listener(lambda _: lost.set())
            await connection.add_listener(agents.ROUTING_CHANNEL, self._heard)
            await connection.add_listener(watches.CHANNEL, lambda *_: watches_changed())
            self._wake_all()  # for whatever changed while nobody listened
            watches_changed()
            while not lost.is_set():
                try:
                    await asyncio.wait_for(lost.wait(), PULSE)
                except TimeoutError:
                    await connection.execute("select 1", timeout=PULSE)
        finally:
            connection.terminate()

    def _heard(self, _connection: object, _pid: int, _channel: str, workflow_id: object) -> None:
        if event := self._next.pop(str(workflow_id), None):
            event.set()

    def _wake_all(self) -> None:
        while self._next:
            self._next.popitem()[1].set()
