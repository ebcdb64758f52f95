"""A cycle's part in the list of problems: it files what it diagnoses, and heeds what the owner has said of them."""

import asyncio
from collections.abc import Sequence

from strop.core import messages as m
from strop.core.agent.manifest import manifest_of
from strop.core.diagnose.diagnosis import Diagnosis
from strop.core.diagnose.model_replies import Decision
from strop.core.diagnose.prompt_context import kinds_by_file
from strop.core.problems import filing
from strop.core.problems.problem import Problem, Sighting
from strop.engine import regression
from strop.engine.ports import Ports


async def known(ports: Ports, order: m.CycleOrder) -> list[Problem]:
    """A cycle that is given its patch looks for no cause, and so has no use for them."""
    return await ports.problems.all() if ports.problems and not order.snapshot else []


async def _filing(ports: Ports, order: m.CycleOrder, diagnosis: Diagnosis) -> filing.Filing:
    assert ports.problems
    cases = await ports.cases.by_id(failure.id for failure in diagnosis.failures)
    if any(failure.suspected for failure in diagnosis.failures):
        cases |= {case.id: case for case in await ports.cases.suspected(order.base)}
    seen = Sighting(
        cycle=order.cycle, version=order.base, snapshot=(await ports.history.versions())[order.base].snapshot
    )
    return filing.Filing(diagnosis, cases, seen, await ports.problems.releases())


async def set_aside(ports: Ports, order: m.CycleOrder, problems: Sequence[Problem], diagnosis: Diagnosis) -> set[str]:
    """File the failures that a rule can tell to be an ignored problem's, before any token is spent on them."""
    found = filing.by_trait([problem for problem in problems if problem.ignored], diagnosis.faults)
    if ports.problems and found:
        filer = await _filing(ports, order, diagnosis)
        async with ports.problems.changing() as latest:
            for problem in latest:
                if problem.id in found and problem.summary:
                    filer.add(problem, found[problem.id])
    return {name for cases in found.values() for name in cases}


async def file(ports: Ports, order: m.CycleOrder, diagnosis: Diagnosis) -> None:
    if not ports.problems or order.snapshot or diagnosis.filed:
        return
    files, filer = await ports.history.files_of(order.base), await _filing(ports, order, diagnosis)
    kinds = await asyncio.to_thread(kinds_by_file, manifest_of(files), files)
    async with ports.problems.changing() as problems:
        await asyncio.to_thread(filer.file, problems, kinds)
    if back := await regression.failing_again(ports, order, problems, filer.in_doubt(problems)):
        async with ports.problems.changing() as problems:
            for problem in problems:
                if problem.id in back and problem.summary:
                    filer.sight(problem)
    await ports.problems.recount()
    diagnosis.filed = True
    await ports.of_cycle(order.cycle).put(diagnosis)


async def steer(ports: Ports, order: m.CycleOrder, decision: Decision) -> Decision:
    kept = ports.of_cycle(order.cycle)
    diagnosis = await kept.get(Diagnosis) or Diagnosis()
    if ports.problems and decision.advice:
        async with ports.problems.changing() as problems:
            filing.advise(problems, diagnosis, decision)
    if (steered := filing.steered(decision, diagnosis)) != decision:
        await kept.put(steered)
    return steered


async def had_its_turn(ports: Ports, diagnosis: Diagnosis) -> None:
    """The problem that was to be fixed next has been aimed at."""
    if ports.problems and diagnosis.first:
        async with ports.problems.changing() as problems:
            for problem in problems:
                problem.next &= problem.id != diagnosis.first
