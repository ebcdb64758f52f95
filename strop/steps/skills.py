"""What a cycle does for an agent of skills: grade new results, and tie each failure to one skill."""

import asyncio

from strop.core import messages as m
from strop.core.agent.manifest import Manifest
from strop.core.agent.skills import Skill, by_skill, skills_of
from strop.core.diagnose.diagnosis import Diagnosis
from strop.core.diagnose.dossier import shown
from strop.core.diagnose.findings import prose
from strop.core.feedback.cases import Case
from strop.core.feedback.items import PASS_MARK
from strop.core.propose.candidates import Choice
from strop.core.safety.privacy import mask_secrets
from strop.core.values import Json, clip, counted
from strop.llm.counsel import Counsel
from strop.llm.errors import UnusableReplyError
from strop.llm.grader import LONGEST, Grade
from strop.llm.prompting import instructions, quoted
from strop.skills.finder import behind
from strop.store import cycles, digest, journal, results, snapshots
from strop.store.database import Db, Pool
from strop.store.workings import Workings

MOST_GRADED = 20  # in one cycle, which leaves most of its tokens for the patch


async def grade_results(pool: Pool, order: m.CycleOrder, counsel: Counsel) -> str | None:
    """Grade the results that woke this cycle. Return why it should end here, if they gave it nothing to do."""
    manifest = counsel.bench.manifest
    if not manifest.grades_results or not (skills := skills_of(manifest, counsel.bench.base)):
        return None
    faults = []
    for name, item in await results.take_ungraded(pool, order.ref, order.cycle, MOST_GRADED):
        await cycles.show_step(pool, order.ref, order.cycle, "grading results")
        skill, how = await asyncio.to_thread(behind, skills, item.get("key"), item.get("input"), item.get("output"))
        try:
            grade = await _grade(counsel, skill, item)
        except UnusableReplyError as error:
            faults.append(text := f"a result could not be graded against {skill.name}: {error}")
            await journal.write(pool, order.ref, f"{order.cycle}/{name}", "not_graded", text, cycle=order.cycle)
            continue
        # The explanation stays out of the log, since the result may become a held-out case.
        text = f"a result {'meets' if grade.score >= PASS_MARK else 'falls short of'} {skill.name} ({how})"
        await journal.write(pool, order.ref, name, "graded", f"{text}: score {grade.score:g}", cycle=order.cycle)
        comment = "\n".join(filter(None, [item.get("comment"), prose(grade.explanation)]))
        await results.set_grade(pool, order.ref, name, {"score": grade.score, "comment": comment, "key": skill.path})
    await digest.digest(pool, order.ref, manifest)
    good, failures = await results.tally(pool, order.ref, order.cycle)
    # Whoever asks for a cycle means the older failures too.
    if failures or (await cycles.get(pool, order.ref, order.cycle))["trigger"].startswith("asked for"):
        return None
    met = [f"{counted(good, 'result meets its', 'results meet their')} skill, so nothing changes"] if good else []
    return "; ".join([*met, *faults[:1]]) or None


async def _grade(counsel: Counsel, skill: Skill, item: dict[str, Json]) -> Grade:
    assert counsel.caller
    manifest, authors = counsel.bench.manifest, [*filter(None, [item.get("author")])]
    standard = {"purpose": manifest.purpose or None, "rubric": manifest.rubric}
    standard["skill"] = mask_secrets(counsel.bench.base[skill.path].text)[:LONGEST]
    given = {"request": item.get("input"), "comment": item.get("comment"), "result": item.get("output")}
    blocks = [quoted(standard), quoted({name: shown(value, authors, LONGEST) for name, value in given.items()})]
    return await counsel.caller.ask("judge", instructions("result", "data"), blocks, Grade, max_tokens=4_000)


async def caseless(db: Db, order: m.CycleOrder, manifest: Manifest) -> list[Case]:
    """A skill says what a good result is, so a bad one teaches something even with no input."""
    return await results.without_input(db, order.ref, order.cycle, order.base) if manifest.of_skills else []


def one_skill_to_a_cause(counsel: Counsel, diagnosis: Diagnosis) -> None:
    manifest = counsel.bench.manifest
    if manifest.of_skills and len(skills := skills_of(manifest, counsel.bench.base)) > 1:
        found = {f.id: behind(skills, f.key, f.input, f.output or f.comment)[0] for f in diagnosis.failures}
        diagnosis.causes = by_skill(diagnosis.causes, found)


async def what_changed(db: Db, publication: m.Publication) -> str:
    """For the log's line on a new version of a skill, which nobody may have read before it went out."""
    ref, proposal = publication.ref, publication.proposal
    if not proposal or not (await snapshots.manifest(db, ref.workspace, publication.snapshot)).of_skills:
        return ""
    choice = await Workings.of_cycle(db, ref, proposal.cycle).get(Choice)
    assert choice and choice.chosen
    mark = "" if proposal.judgement.verdict == "better" else " (unproven)"
    story = clip(" ".join(choice.chosen.story.split()), 300)
    return f"{mark}. Changed {', '.join(choice.chosen.reasons) or 'the skill'}: {story}"
