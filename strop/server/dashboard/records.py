"""Pages of runs, feedback and cases."""

import json
import shlex
from dataclasses import replace
from typing import Annotated, Literal

from fastapi import Form, Query, Request
from fastapi.responses import Response

from strop.core.diagnose.scanning import Suspicion
from strop.core.diagnose.trouble import DESCRIPTIONS
from strop.core.explain import transcript
from strop.core.explain.record_filters import CaseFilter, FeedbackFilter, Filter, RunFilter
from strop.core.feedback import case_edits, conversations
from strop.core.feedback.case_edits import Change, Rating, Said
from strop.core.feedback.cases import Case, is_heard
from strop.core.feedback.items import PASS_MARK, Feedback, Picked, RunId, parse
from strop.core.trial.text import same
from strop.core.values import Json, clip, digest, storable
from strop.errors import InputError, RefusedError
from strop.server.context import About, Subject
from strop.server.dashboard import pages
from strop.server.routes import intake, records
from strop.store import browsing, suspicions
from strop.store.browsing import Page, said_of
from strop.store.rating_queue import OWN_RATING

LONGEST_SHOWN = 200_000
LONGEST_EDITED = 200_000
RATING_ATTEMPTS = 10

router = pages.page_router()

Id = Annotated[RunId, Query(alias="id")]
Text = Annotated[str, Form()]
Ticked = Annotated[bool, Form()]


def _pretty(value: Json, most: int = LONGEST_SHOWN) -> str:
    if isinstance(value, str):
        return clip(value, most)
    short = json.dumps(value, ensure_ascii=False)
    return short if len(short) <= 80 else clip(json.dumps(value, ensure_ascii=False, indent=2), most)


def _took(seconds: float) -> str:
    if seconds < 0.001:
        return "<1 ms"
    return f"{seconds * 1000:.0f} ms" if seconds < 1 else f"{seconds:.4g} s"


def _is_withdrawal(item: dict[str, Json]) -> bool:
    return bool(item["replaces"]) and all(item[name] is None for name in ("input", "score", "expected", "comment"))


def _editable(value: Json) -> tuple[str, bool] | None:
    """A value for a text box, and whether it stands there as JSON. A browser would alter these two characters."""
    plain = value is None or (isinstance(value, str) and not {"\r", "\0"} & set(value))
    text = (value or "") if plain else json.dumps(value, ensure_ascii=False, indent=2)
    return (text, not plain) if len(text) <= LONGEST_EDITED else None


def typed_value(text: str, as_json: bool = False) -> Json:
    if not text.strip():
        return None
    try:
        return storable(json.loads(text)) if as_json else text.replace("\r\n", "\n")
    except (ValueError, RecursionError) as error:
        raise InputError(f"The expected answer is not JSON ({error}). Mend it, or untick the JSON box.") from None


def _untouched(value: Json) -> Json:
    """What a form sends back if it shows this value and nobody types in its box."""
    return typed_value(*_editable(value) or ("", False))


def _stamp(value: Json) -> str:
    """A form carries this, so that what a person changed can be told from what has changed under them."""
    return digest(_untouched(value))


def _list(request: Request, template: str, about: Subject, wanted: Filter, page: Page) -> Response:
    def address(before: int | None) -> str:
        return pages.link(request.url.path, **terms, before=None if before is None else str(before))

    terms = {name: value for name, value in request.query_params.items() if name != "before"}
    return pages.render(
        request,
        template,
        about,
        wanted=wanted,
        page=page,
        older=page.next is not None and address(page.next),
        newest=wanted.before is not None and address(None),
    )


@router.get("/{agent}/runs")
async def runs(request: Request, about: About, wanted: Annotated[RunFilter, Query()]) -> Response:
    return _list(request, "runs.html", about, wanted, await records.runs(about, wanted))


@router.get("/{agent}/feedback")
async def feedback(request: Request, about: About, wanted: Annotated[FeedbackFilter, Query()]) -> Response:
    return _list(request, "feedback.html", about, wanted, await records.feedback(about, wanted))


@router.get("/{agent}/cases")
async def cases(request: Request, about: About, wanted: Annotated[CaseFilter, Query()]) -> Response:
    return _list(request, "cases.html", about, wanted, await records.list_cases(about, wanted))


@router.get("/{agent}/run")
async def run(request: Request, about: About, name: Id) -> Response:
    found = await records.rated(about, name)
    shown = await run_values(about, found)
    return pages.render(
        request,
        "run.html",
        about,
        **shown,
        case=found.case,
        not_applied=found.not_applied,
        answer=("", _is_structured(found)) if found.right_answer is None else _editable(found.right_answer),
        shown=_stamp(found.right_answer),
        seq=found.seq,
        older=await browsing.run_beside(about.pool, about.ref, found.seq, newer=False),
        newer=await browsing.run_beside(about.pool, about.ref, found.seq, newer=True),
    )


async def run_values(about: Subject, found: records.Rated) -> dict[str, Json]:
    """What a page needs to show a run in its conversation, and the form that rates it."""
    name, conversation = found.run["id"], found.run["conversation"]
    (earlier, more_earlier), (later, more_later) = [
        await browsing.turns_beside(about.pool, about.ref, conversation, found.seq, newer=newer)
        if conversation
        else ([], False)
        for newer in (False, True)
    ]
    last = next(iter(await _own_ratings(about, name)), None)
    typed = last and last.item  # the words of a rating that was withdrawn come back to the form
    return {
        "run": found.run,
        "turns": transcript.conversation(earlier, found.run, later),
        "more_turns": more_earlier or more_later,
        "suspicion": await _suspicion(about, name),
        "feedback": (await records.feedback(about, FeedbackFilter(run=name))).items,
        "own": await own_rating(about, name),
        "correction": _editable(typed.expected)
        if typed and typed.expected is not None
        else ("", _is_structured(found)),
        "comment": typed and typed.comment,
        "unheard": not _is_heard(about, found),
    }


def _is_structured(found: records.Rated) -> bool:
    """A person corrects a message in words, whatever its wrapping."""
    return not isinstance(conversations.last_words(found.output, "assistant"), str | None)


async def _suspicion(about: Subject, run: str) -> Suspicion | None:
    """What was suspected of it, whether or not it has been rated since."""
    found = (await suspicions.of_runs(about.pool, about.ref, [run])).get(run)
    return unrated if found and (unrated := replace(found, rated=False)).by else None


async def own_rating(about: Subject, run: str) -> Feedback | None:
    return next((each.item for each in await _own_ratings(about, run) if not each.replaced), None)


async def _own_ratings(about: Subject, run: str) -> list[Said]:
    return [each for each in await said_of(about.pool, about.ref, run, OWN_RATING) if each.item.author == about.name]


def _is_heard(about: Subject, found: records.Rated) -> bool:
    return is_heard(found.manifest, Feedback.model_construct(author=about.name))


@router.post("/{agent}/run/rate")
async def rate(
    request: Request,
    about: About,
    name: Id,
    rating: Annotated[Literal["good", "bad"], Form()],
    expected: Text = "",
    as_json: Ticked = False,
    comment: Text = "",
    replaces: Text = "",
) -> Response:
    """`replaces` is the rating that the form showed. Another tab may have replaced that one already."""
    typed = Rating(rating == "good", typed_value(expected, as_json), typed_value(comment))
    said = f"You rated this run {rating}. {await give_rating(about, name, typed, replaces)}".strip()
    return pages.done(request, pages.link(f"{pages.base(about)}/run", id=name), said)


async def give_rating(about: Subject, run: str, typed: Rating, shown_id: str, picked_as: Picked | None = None) -> str:
    """Return what there is to say of its case. A suspected run is no sample, by whichever page it was found."""
    found = await records.rated(about, run)
    if picked_as != "for_proposal" and await _suspicion(about, run):
        picked_as = "suspected"
    was, now = await _store_rating(about, found, typed, shown_id, picked_as)
    return await _pass_on_to_case(about, run, was, now) or ""


async def withdraw_rating(about: Subject, run: str) -> str:
    """Return what there is to say of its case."""
    await records.rated(about, run)
    if not (item := await own_rating(about, run)):
        return ""
    await _withdraw(about, [item])
    return (item.expected is not None and await _pass_on_to_case(about, run, Rating.of(item), Rating(False))) or ""


async def _withdraw(about: Subject, items: list[Feedback]) -> None:
    withdrawals = [{"id": f"withdrawn-{item.id}", "replaces": item.id, "author": about.name} for item in items]
    await intake.send_feedback(about, withdrawals)


async def _store_rating(
    about: Subject, found: records.Rated, typed: Rating, shown_id: str, picked_as: Picked | None
) -> tuple[Rating | None, Rating]:
    """Return the person's earlier rating, and the one that is now their only one.

    Its id comes from that of their last. So of two that are sent at once only one is stored, and the other tries again.
    """
    name = found.run["id"]
    for _ in range(RATING_ATTEMPTS):
        own = await _own_ratings(about, name)
        live = [each.item for each in own if not each.replaced]
        shown = next((Rating.of(each.item) for each in own if each.item.id == shown_id), None)
        if shown:
            shown = replace(shown, expected=_untouched(shown.expected))
        was = Rating.of(live[0]) if live else None
        now = case_edits.revised(found.manifest, found.run["output"], typed, shown, was)
        if len(live) > 1:  # release 0.1.0 let a person have several
            await _withdraw(about, live[1:])
        if now == was:
            return was, now
        item = {
            "id": OWN_RATING + digest(name, about.name, own[0].item.id if own else None),
            "run": name,
            "score": int(now.good),
            "expected": now.expected,
            "comment": now.comment,
            "author": about.name,
            "replaces": live[0].id if live else None,
            "picked_as": own[0].item.picked_as if own else picked_as,  # a second thought does not change that
        }
        if (await intake.send_feedback(about, item)).added:
            return was, now
    raise RefusedError("Other ratings of this run in your name kept coming first. Yours was not stored. Try again.")


async def _pass_on_to_case(about: Subject, run: str, was: Rating | None, now: Rating) -> str | None:
    """Say what a rating means for a case that feedback cannot change. Whoever rates here may also edit cases."""
    found = await records.rated(about, run)
    if not (case := found.case):
        return None
    earlier = was.expected if was else None
    taken_back = earlier is not None and now.expected is None and same(earlier, case.expected)
    answer = found.output if taken_back and now.good else now.expected
    is_news = answer is not None and answer != earlier and not same(answer, case.expected)
    if is_news and case_edits.follows_its_editors(case) and _is_heard(about, found):
        await records.add_case(about, records.NewCase(run=run, expected=answer))
        return f"Its case now expects {clip(answer)!r}."
    if case.source != "feedback" and not case.retired and now.expected is None:
        if taken_back:
            return "Its case still expects your earlier correction. Open the case to change that."
        if not now.good and found.output is not None and same(found.output, case.expected):
            return "Its case still expects this answer. Give the right one, or retire the case."
    return found.not_applied


@router.post("/{agent}/run/case")
async def make_case(
    request: Request,
    about: About,
    name: Id,
    expected: Text = "",
    as_json: Ticked = False,
    critical: Ticked = False,
    shown: Text = "",
) -> Response:
    """An answer that the form only suggested gives way to what has been said since the page was drawn."""
    answer, found = typed_value(expected, as_json), await records.rated(about, name)
    if answer is None or digest(answer) == shown:
        answer = found.case.expected if found.case and not case_edits.correction(found.said) else None
    asked = {"run": name, "expected": answer, "critical": critical or None}
    made = await records.add_case(about, parse(records.NewCase, asked))
    said = "The case is saved." if found.case else "The run is now a case."
    return pages.done(request, f"{pages.base(about)}/cases/{made['id']}", said)


@router.get("/{agent}/feedback-item")
async def feedback_item(request: Request, about: About, name: Id) -> Response:
    item = await records.feedback_item(about, name)
    has_run = await browsing.has_run(about.pool, about.ref, item["run"])
    return pages.render(request, "feedback_item.html", about, item=item, has_run=has_run)


@router.get("/{agent}/cases/{name}")
async def case(request: Request, about: About, name: RunId) -> Response:
    found = await records.case(about, name)
    said = await records.feedback(about, FeedbackFilter(case=name, limit=10))
    answer, shown = _editable(found["expected"]), _stamp(found["expected"])
    has_run = await browsing.has_run(about.pool, about.ref, found["run"])
    return pages.render(
        request, "case.html", about, case=found, feedback=said, answer=answer, shown=shown, has_run=has_run
    )


@router.post("/{agent}/cases/{name}/fix")
async def fix(
    request: Request,
    about: About,
    name: RunId,
    expected: Text = "",
    as_json: Ticked = False,
    critical: Ticked = False,
    shown: Text = "",
    was_critical: Annotated[bool | None, Form()] = None,
) -> Response:
    """Only what the person changed in the form is saved, so that a colleague's change to the rest stays."""
    answer = typed_value(expected, as_json)

    def decide(now: Case) -> Change:
        edits = {} if critical == was_critical else {"critical": critical}
        if digest(answer) in (shown, _stamp(now.expected)):
            return parse(Change, edits)
        if shown and shown != _stamp(now.expected):
            raise RefusedError(
                f"Since you opened this case, its expected answer has become {clip(now.expected, 200)!r}. "
                "Nothing was saved. To replace that answer, reload the page and save again."
            )
        return parse(Change, edits | {"expected": answer})

    await records.edit_case(about, name, decide)
    return pages.done(request, f"{pages.base(about)}/cases/{name}", "The case is saved.")


@router.post("/{agent}/cases/{name}/retire")
async def retire(request: Request, about: About, name: RunId, retired: Ticked) -> Response:
    await records.change_case(about, name, Change(retired=retired))
    message = "The case is retired." if retired else "The case is in use again."
    return pages.done(request, f"{pages.base(about)}/cases/{name}", message)


pages.templates.filters |= {"pretty": _pretty, "took": _took, "entries": transcript.entries, "shell": shlex.quote}
pages.templates.tests |= {"transcript": conversations.is_transcript, "withdrawal": _is_withdrawal}
pages.templates.globals |= {"pass_mark": PASS_MARK, "sign_words": DESCRIPTIONS, "longest_shown": LONGEST_SHOWN}
