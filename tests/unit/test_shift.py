"""When an activity can be stopped at no cost."""

import asyncio

from strop.sandbox import shift


async def test_a_shift_ends_once_what_is_under_way_is_done_and_nothing_new_starts():
    own, done, go = shift.begin(), [], asyncio.Event()

    async def case(name):
        async with shift.job():
            await go.wait()
            await asyncio.create_task(ask(f"{name}'s call"))
        done.append(name)

    async def ask(name):
        async with shift.call():
            await go.wait()
        done.append(name)

    early = [asyncio.create_task(case("case")), asyncio.create_task(ask("proposer's call"))]
    await asyncio.sleep(0)
    ending = asyncio.create_task(own.end())
    late = [asyncio.create_task(case("late case"))]
    await asyncio.sleep(0.01)
    assert not ending.done()
    go.set()
    await asyncio.wait_for(asyncio.gather(ending, *early), 10)
    late.append(asyncio.create_task(ask("late call")))
    await asyncio.sleep(0.01)
    assert sorted(done) == ["case", "case's call", "proposer's call"]
    assert all(task.cancel() for task in late)
