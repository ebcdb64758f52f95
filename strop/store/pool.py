"""A pool of connections of which no agent can hold all."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

import asyncpg

from strop.telemetry import spans

CONNECTIONS = 16
FOR_ONE_AGENT = 10

if TYPE_CHECKING:
    _Base = asyncpg.Pool[asyncpg.Record]
else:
    _Base = asyncpg.Pool


class FairPool(_Base):
    """Past its share, an agent's requests and activities wait for each other, and so in nobody else's way."""

    def __init__(self, url: str, **options: Any) -> None:
        super().__init__(
            url,
            min_size=1,
            max_size=CONNECTIONS,
            max_queries=50_000,
            max_inactive_connection_lifetime=60,
            # Or each statement of each connection has a timer, and hundreds wake the process minutes after its work.
            max_cached_statement_lifetime=0,
            loop=None,
            connection_class=asyncpg.Connection,
            record_class=asyncpg.Record,
            **options,
        )
        self._shares: WeakValueDictionary[tuple[str, str], asyncio.Semaphore] = WeakValueDictionary()

    @asynccontextmanager
    async def acquire(self, *, timeout: float | None = None) -> AsyncIterator[Any]:  # type: ignore[override]
        """The pool's own `fetch`, `execute` and the rest come through here too."""
        async with self._share() or nullcontext(), super().acquire(timeout=timeout) as connection:
            yield connection

    def _share(self) -> asyncio.Semaphore | None:
        place = spans.here()
        if not place.agent:
            return None
        return self._shares.setdefault((place.workspace or "default", place.agent), asyncio.Semaphore(FOR_ONE_AGENT))
