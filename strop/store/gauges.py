"""What each agent's last survey found, kept so that a page need not work it out again."""

from pydantic import BaseModel

from strop.core.messages import Ref
from strop.core.roll_out import rollout
from strop.core.trigger.triggers import Gauge
from strop.store.database import Db, key


class Gauges(BaseModel):
    triggers: list[Gauge] = []
    revision: int = 0  # of the routing that `traffic` is about
    traffic: rollout.Reading = rollout.Reading()
    cooldown: float = 0  # in seconds


async def save(db: Db, ref: Ref, gauges: Gauges, *, stages: int, asks: int | None) -> None:
    await db.execute(
        """
        insert into surveys values ($1, $2, $3, $4, $5)
        on conflict (workspace, agent) do update set stages = $3, asks = $4, gauges = $5, at = excluded.at
        """,
        *key(ref),
        stages,
        asks,
        gauges.model_dump(mode="json"),
    )


async def read(db: Db, ref: Ref) -> Gauges:
    found = await db.fetchval("select gauges from surveys where workspace = $1 and agent = $2", *key(ref))
    return Gauges.model_validate(found or {})
