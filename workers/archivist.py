"""Copying closed histories to PostgreSQL before Temporal deletes them."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from temporalio.client import Client

from strop.store.database import Pool


@asynccontextmanager
async def archiving(client: Client, pool: Pool) -> AsyncIterator[None]:
    yield
