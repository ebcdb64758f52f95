"""What one cycle's search leaves for the next."""

from pydantic import BaseModel

from strop.core.messages import Ref
from strop.core.propose.candidates import Candidate
from strop.core.propose.search import after_gate
from strop.core.propose.search.moves import Memory
from strop.store.database import Db
from strop.store.workings import Workings


class Carry(BaseModel):
    base: str = ""  # the live version's snapshot, on which `candidate` was made
    candidate: Candidate | None = None
    memory: Memory = Memory()


def _shelf(db: Db, ref: Ref) -> Workings:
    return Workings(db, ref, "search")


async def recall(db: Db, ref: Ref, live: str) -> Carry:
    """Work on another version than the live one is let go."""
    carry = await _shelf(db, ref).get(Carry) or Carry()
    if carry.base != live or not carry.candidate or carry.candidate.snapshot != carry.memory.carried:
        return Carry(base=live, memory=carry.memory.model_copy(update={"carried": None}))
    return carry


async def keep(db: Db, ref: Ref, carry: Carry) -> None:
    await _shelf(db, ref).put(carry)


async def note_verdict(db: Db, ref: Ref, proposal: str, verdict: str) -> None:
    carry = await _shelf(db, ref).get(Carry)
    if carry and carry.candidate and carry.candidate.snapshot == proposal:
        await keep(db, ref, carry.model_copy(update={"memory": after_gate(carry.memory, proposal, verdict)}))
