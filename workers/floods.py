"""Noticing a flood of large signals, by the activities that store them."""

import asyncio
import time
from contextlib import suppress
from typing import Any

from temporalio import activity
from temporalio.worker import ActivityInboundInterceptor, ExecuteActivityInput, Interceptor

LARGE_DELIVERY = 200_000  # bytes
LASTS = 30  # seconds after its last sign


class Floods(Interceptor):
    def __init__(self) -> None:
        self._begun = asyncio.Event()
        self._until = 0.0

    def intercept_activity(self, next: ActivityInboundInterceptor) -> ActivityInboundInterceptor:
        return _Inbound(next, self)

    def note(self) -> None:
        self._until = time.monotonic() + LASTS
        self._begun.set()

    async def wait(self, seconds: float) -> None:
        """Until there is a flood, or for so long."""
        if time.monotonic() > self._until:
            self._begun.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await self._begun.wait()


class _Inbound(ActivityInboundInterceptor):
    def __init__(self, next: ActivityInboundInterceptor, floods: Floods) -> None:
        super().__init__(next)
        self._floods = floods

    async def execute_activity(self, input: ExecuteActivityInput) -> Any:
        name = activity.info().activity_type
        if name == "collect_signals" or (name == "store_signals" and len(input.args[1]) >= LARGE_DELIVERY):
            self._floods.note()
        return await super().execute_activity(input)
