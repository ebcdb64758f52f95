"""Bugs that `--plant` patches into the worker, to show that the checks can fail."""

from strop.core.lifecycle import State
from strop.delivery import dispatch
from strop.store import intake


def recount():
    """Signalled feedback is counted as delivered, not as stored. Only a retry shows it."""
    add = intake.add_feedback

    async def add_and_miscount(db, ref, items, live):
        await add(db, ref, items, live)
        return len(items)

    intake.add_feedback = add_and_miscount


def off_by_one():
    """The last item of each delivery of signals is left out."""
    add = intake.add_feedback
    intake.add_feedback = lambda db, ref, items, live: add(db, ref, items[:-1], live)


def hasty():
    """A version goes live once its announcement is queued, not once it has been sent."""
    announced = dispatch.announced

    async def assume_told(*arguments):
        await announced(*arguments)
        return True

    dispatch.announced = assume_told


def no_cooldown():
    State.cooldown_until = lambda self, now: None


def no_approval():
    State.needs_approval = lambda self, proposal: None


PLANTS = {plant.__name__.replace("_", "-"): plant for plant in (recount, off_by_one, hasty, no_cooldown, no_approval)}
