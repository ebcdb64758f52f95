"""What every page shares: cookies, templates, the way back after an action, and a status that never takes long."""

import asyncio
import os
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from functools import partial
from typing import Any, TypeVar
from urllib.parse import quote, unquote, urlencode, urlsplit

import jinja2
from fastapi import APIRouter, Depends, HTTPException, Request
from fastapi.responses import HTMLResponse, JSONResponse, RedirectResponse, Response
from temporalio.service import RPCError

import strop
from strop.core.agent.manifest_schema import NAME
from strop.core.cost import dollars
from strop.core.diagnose.introspection import amount
from strop.core.feedback.conversations import last_words
from strop.core.feedback.otlp_messages import structured
from strop.core.lifecycle import Status
from strop.core.messages import Ref
from strop.core.values import Json, as_text, clip, counted, storable
from strop.errors import InputError
from strop.server.body_limits import BODY_BYTES
from strop.server.context import Called, Caller, Subject
from strop.server.dashboard import tabs

PATIENCE = 0.7  # seconds

Result = TypeVar("Result")

_overdue: dict[str, asyncio.Future[Any]] = {}

HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; connect-src 'self'; "
        "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}
LONGEST_REASON = 1_000
_UNITS = (("day", 86_400), ("hour", 3_600), ("minute", 60))


async def promptly(topic: str, ask: Callable[[], Awaitable[Result]]) -> Result | None:
    """None if the answer is late. The question then stays open, and until it ends nobody waits on that topic again."""
    if topic in _overdue:
        return None
    asked = asyncio.ensure_future(ask())
    if (await asyncio.wait([asked], timeout=PATIENCE))[0]:
        return asked.result()
    if _overdue.setdefault(topic, asked) is asked:
        asked.add_done_callback(partial(_ended, topic))
    else:
        asked.cancel()
    return None


def _ended(topic: str, asked: asyncio.Future[Any]) -> None:
    del _overdue[topic]
    if not asked.cancelled():
        asked.exception()  # or asyncio would log it, though whoever asks next meets it too


async def status(about: Subject) -> Status:
    workflow_client, ref = about.workflow_client, about.ref
    found = await promptly(ref.workflow_id, partial(workflow_client.status, ref))
    return found or await workflow_client.recorded_status(ref)


async def standstill(caller: Caller) -> str | None:
    """What holds up every agent at once, if anything does."""
    try:
        polled = await promptly("Temporal", caller.workflow_client.has_worker)
    except RPCError:
        polled = None
    if polled:
        return None
    cause = "Temporal is slow or does not answer" if polled is None else "No worker is running"
    waits = "feedback is taken in and you can roll back, but publishes and automatic reverts wait"
    return f"{cause}. Meanwhile {waits}. `strop doctor` says more."


def page_router() -> APIRouter:
    """For pages under one workspace. A path goes on as "" or "/{agent}/runs"."""
    first = [Depends(_keep_form), Depends(_find_tabs)]
    return APIRouter(prefix="/w/{workspace}", include_in_schema=False, dependencies=first)


async def _find_tabs(request: Request, caller: Called) -> None:
    """A refresh leaves the tabs as they are, and so does not pay for them."""
    agent = request.path_params.get("agent", "")
    if NAME.fullmatch(agent) and "strop-refresh" not in request.headers:
        request.state.hidden_tabs = await tabs.hidden(caller.pool, Ref(workspace=caller.workspace, agent=agent))


async def _keep_form(request: Request) -> None:
    """So that the page of an error can hand back what was typed."""
    if request.method == "POST":
        request.state.form = await request.form(max_part_size=BODY_BYTES)


def cookie_name(request: Request, what: str = "sign_in") -> str:
    """Browsers share cookies among the ports of a host, and two homes may run on one."""
    return f"strop_{what}_{request.url.port or 0}"


async def same_origin(request: Request) -> None:
    """Browsers set these two headers themselves, so another site's page cannot act for the user."""
    if request.method in ("GET", "HEAD"):
        return
    site, origin = request.headers.get("sec-fetch-site"), request.headers.get("origin", "")
    if not (site == "same-origin" if site else origin.partition("://")[2] == request.url.netloc):
        raise HTTPException(403, "This action came from another site, so it was refused. Use the dashboard's buttons.")


def base(caller: Caller) -> str:
    """The address of the caller's list of agents, or of the agent that the request is about."""
    return f"/w/{caller.workspace}" + (f"/{caller.ref.agent}" if isinstance(caller, Subject) else "")


def link(path: str, /, **query: Json) -> str:
    """Parameters that are None, false or empty are left out."""
    kept = {name: value for name, value in query.items() if value is not None and value is not False and value != ""}
    return f"{path}?{urlencode(kept, errors='replace')}" if kept else path


def temporal_link(caller: Caller, workflow_id: str) -> str | None:
    """A workflow's page in Temporal's own UI, if its address is known. That shows every workspace."""
    ui = os.environ.get("STROP_TEMPORAL_UI", "").rstrip("/")
    if not caller.is_operator or urlsplit(ui).scheme not in ("http", "https"):
        return None
    return f"{ui}/namespaces/{quote(caller.workflow_client.client.namespace)}/workflows/{quote(workflow_id, safe='')}"


def render(
    request: Request, template: str, caller: Caller | None, *, status_code: int = 200, **values: Json
) -> Response:
    """Templates also get `base`, `workspace`, `agent` (a name, or None), `caller`, `archived` and `may_steer`."""
    said = cookie_name(request, "said")
    refreshing = "strop-refresh" in request.headers
    archived = isinstance(caller, Subject) and caller.routing.archived
    shared = {
        "request": request,
        "caller": caller,
        "may_steer": bool(caller and caller.may_steer) and not archived,
        "archived": archived,
        "tabs_for": partial(tabs.shown, getattr(request.state, "hidden_tabs", ())),
        "base": base(caller) if caller else "",
        "workspace": caller and caller.workspace,
        "agent": caller.ref.agent if isinstance(caller, Subject) else None,
        "said": "" if refreshing else unquote(request.cookies.get(said, "")),
    }
    text = templates.get_template(template).render(shared | values)
    response = HTMLResponse(storable(text), status_code, HEADERS)
    if shared["said"]:
        response.delete_cookie(said)
    return response


def done(request: Request, address: str, message: str = "") -> Response:
    """End an action: go to the address, and say there what has happened."""
    scripted = "application/json" in request.headers.get("accept", "")
    response = JSONResponse({"go": address}) if scripted else RedirectResponse(address, 303)
    if message:
        said = quote(clip(message, 300), errors="replace")
        response.set_cookie(cookie_name(request, "said"), said, max_age=60, httponly=True, samesite="strict")
    return response


def reason(typed: str) -> str:
    """One that is too long is refused here. A box with `maxlength` would cut a pasted one, and say nothing."""
    text = " ".join(storable(typed).replace("\0", "").split())
    if len(text) > LONGEST_REASON:
        raise InputError(f"A reason may have {LONGEST_REASON:,} characters, and this one has {len(text):,}.")
    return text


async def compile_templates() -> None:
    """Once the start is over, and one at a time. Or each page's first visitor would wait for its own."""
    await asyncio.sleep(5)
    for name in templates.list_templates():
        templates.get_template(name)
        await asyncio.sleep(0.1)


def last_request(value: Json) -> Json:
    """What the user said last in a conversation, which may come as JSON text. Any other input stands for itself."""
    words = last_words(parsed := structured(value), "user")
    return value if words is parsed else words


def asked(value: Json) -> str:
    """An input on one line."""
    return " ".join(as_text(last_request(value))[:1_000].split()) or "(blank)"


def ago(time: datetime) -> str:
    seconds = (datetime.now(UTC) - time).total_seconds()
    for unit, length in _UNITS:
        if abs(seconds) >= length:
            count = abs(seconds) / length
            return f"{counted(int(count), unit)} ago" if seconds > 0 else f"in {counted(round(count), unit)}"
    return "just now" if seconds > -1 else "in under a minute"


templates = jinja2.Environment(
    loader=jinja2.PackageLoader("strop.server.dashboard"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
templates.globals |= {"link": link, "temporal_link": temporal_link, "release": strop.__version__}
templates.filters |= {
    "ago": ago,
    "asked": asked,
    "last_request": last_request,
    "answered": partial(last_words, role="assistant"),
    "clip": clip,
    "amount": amount,
    "counted": counted,
    "dollars": dollars,
    "text": as_text,
    "number": "{:,}".format,
    "percent": "{:.0%}".format,
    "utc": lambda time: time.astimezone(UTC).strftime("%Y-%m-%d %H:%M:%S UTC"),
}
