"""Pages of runs, feedback and cases."""

import json
import shlex
from typing import Annotated, Literal

from fastapi import Form, Query, Request
from fastapi.responses import Response

from strop.core.explain.browsing import CaseFilter, FeedbackFilter, Filter, RunFilter
from strop.core.feedback import conversations
from strop.core.feedback.corrections import Change
from strop.core.feedback.items import PASS_MARK, RunId, parse
from strop.core.values import Json, clip, digest
from strop.errors import InputError
from strop.server.context import About, Subject
from strop.server.dashboard import pages
from strop.server.routes import browsing, intake
from strop.store import agents
from strop.store.browsing import Page

LONGEST_SHOWN = 20_000
LONGEST_EDITED = 200_000
_OWN = "dashboard-"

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


def _editable(value: Json) -> tuple[str, bool] | None:
    """A value for a text box, and whether it stands there as JSON. A browser would alter these two characters."""
    plain = value is None or (isinstance(value, str) and not {"\r", "\0"} & set(value))
    text = (value or "") if plain else json.dumps(value, ensure_ascii=False, indent=2)
    return (text, not plain) if len(text) <= LONGEST_EDITED else None


def _typed(text: str, as_json: bool) -> Json:
    if not text.strip():
        return None
    try:
        return json.loads(text) if as_json else text.replace("\r\n", "\n")
    except (ValueError, RecursionError) as error:
        raise InputError(f"The expected answer is not JSON ({error}). Mend it, or untick the JSON box.") from None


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
    return _list(request, "runs.html", about, wanted, await browsing.runs(about, wanted))


@router.get("/{agent}/feedback")
async def feedback(request: Request, about: About, wanted: Annotated[FeedbackFilter, Query()]) -> Response:
    return _list(request, "feedback.html", about, wanted, await browsing.feedback(about, wanted))


@router.get("/{agent}/cases")
async def cases(request: Request, about: About, wanted: Annotated[CaseFilter, Query()]) -> Response:
    return _list(request, "cases.html", about, wanted, await browsing.list_cases(about, wanted))


@router.get("/{agent}/run")
async def run(request: Request, about: About, name: Id) -> Response:
    found = await browsing.run(about, name)
    own = [item for item in found["feedback"] if item["id"].startswith(_OWN) and item["author"] == about.name]
    heard = (await agents.manifest_of(about.pool, about.ref, about.routing.live)).trigger.authors
    return pages.render(
        request,
        "run.html",
        about,
        run=found,
        replaces=own[0]["id"] if own else "",
        unheard=heard is not None and about.name not in heard,
        answer=_editable(None if found["error"] else found["output"]),
    )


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
    """The item's id comes from its content, so a form that is sent twice adds one."""
    await browsing.run(about, name)
    item = {
        "run": name,
        "score": int(rating == "good"),
        "expected": _typed(expected, as_json),
        "comment": _typed(comment, False),
        "author": about.name,
        "replaces": replaces or None,
    }
    await intake.send_feedback(about, item | {"id": _OWN + digest(item)})
    return pages.done(request, pages.link(f"{pages.base(about)}/run", id=name), f"You rated this run {rating}.")


@router.post("/{agent}/run/case")
async def make_case(
    request: Request, about: About, name: Id, expected: Text = "", as_json: Ticked = False, critical: Ticked = False
) -> Response:
    asked = {"run": name, "expected": _typed(expected, as_json), "critical": critical or None}
    made = await browsing.add_case(about, parse(browsing.NewCase, asked))
    return pages.done(request, f"{pages.base(about)}/cases/{made['id']}", "The run is now a case.")


@router.get("/{agent}/feedback-item")
async def feedback_item(request: Request, about: About, name: Id) -> Response:
    return pages.render(request, "feedback_item.html", about, item=await browsing.feedback_item(about, name))


@router.get("/{agent}/cases/{name}")
async def case(request: Request, about: About, name: RunId) -> Response:
    found = await browsing.case(about, name)
    said = await browsing.feedback(about, FeedbackFilter(case=name, limit=10))
    return pages.render(request, "case.html", about, case=found, feedback=said, answer=_editable(found["expected"]))


@router.post("/{agent}/cases/{name}/fix")
async def fix(
    request: Request, about: About, name: RunId, expected: Text = "", as_json: Ticked = False, critical: Ticked = False
) -> Response:
    change = parse(Change, {"expected": _typed(expected, as_json), "critical": critical})
    await browsing.change_case(about, name, change)
    return pages.done(request, f"{pages.base(about)}/cases/{name}", "The case is saved.")


@router.post("/{agent}/cases/{name}/retire")
async def retire(request: Request, about: About, name: RunId, retired: Ticked) -> Response:
    await browsing.change_case(about, name, Change(retired=retired))
    message = "The case is retired." if retired else "The case is in use again."
    return pages.done(request, f"{pages.base(about)}/cases/{name}", message)


pages.templates.filters |= {"pretty": _pretty, "took": _took, "spoken": conversations.said, "shell": shlex.quote}
pages.templates.tests["transcript"] = conversations.is_transcript
pages.templates.globals["pass_mark"] = PASS_MARK
