"""Routes that tell how well an agent does over time, and what improving it has cost."""

import time

from fastapi import APIRouter

from strop.core.explain import quality
from strop.server.context import About
from strop.store import quality as rollup

router = APIRouter(prefix="/v1/agents")


@router.get("/{agent}/quality")
async def over_time(
    about: About, period: quality.Period = "all", measure: quality.Measure | None = None
) -> quality.Quality:
    """Quality over time. Feedback counts at the time of its run. By default the measure is one that it supports."""
    name = about.ref.agent
    born, last = (await rollup.lives(about.pool, about.workspace, [name]))[name]
    span = quality.span(born, last if period == "all" else int(time.time()), quality.LENGTHS.get(period))
    slots = await rollup.slots(about.pool, about.workspace, {name: span})
    return quality.read(span, slots[name], await rollup.marks(about.pool, about.ref, span), measure)


@router.get("/{agent}/spending")
async def spending(about: About) -> dict[str, rollup.Spent]:
    """Tokens and US dollars spent on cycles and trials: `today`, in the last 30 days (`month`), and in `all`."""
    return await rollup.spent(about.pool, about.ref)
