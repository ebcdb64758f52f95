"""Signing in, by a link that works once or by a token, and signing out."""

import re
from contextlib import suppress
from typing import Annotated

from fastapi import APIRouter, Depends, Form, HTTPException, Request
from fastapi.responses import RedirectResponse, Response
from pydantic import BaseModel, Field

from strop.server import roles
from strop.server.context import Called, Caller, identify
from strop.server.dashboard import pages
from strop.server.routes import audit
from strop.store import tokens

_PAGE = re.compile(r"/w/[!-~]*")  # any other address could lead off the site

router = APIRouter()


class Wanted(BaseModel, extra="forbid"):
    page: str = Field("/", max_length=1_000)


class Link(BaseModel):
    path: str


def _claim(caller: Caller) -> tokens.Claim:
    return tokens.Claim(caller.token_hash, caller.workspace, caller.name)


def _safe(page: str) -> str:
    return page if _PAGE.fullmatch(page) else "/"


@router.post("/v1/sign-ins")
async def make_link(caller: Called, wanted: Wanted | None = None) -> Link:
    """Make a link that signs one browser in to the dashboard as the caller. It works once, within a day."""
    page = _safe(wanted.page if wanted else "/")
    code = await tokens.add_sign_in(caller.pool, "link", _claim(caller))
    await audit.note(caller, "link_made", "made a link that signs in to the dashboard")
    return Link(path=pages.link("/login", code=code, page=page != "/" and page))


@router.get("/login", include_in_schema=False)
async def sign_in_page(request: Request, code: str = "", page: str = "/") -> Response:
    pool, page = request.app.state.services.pool, _safe(page)
    if code and (claim := await tokens.take_sign_in(pool, "link", code)):
        with suppress(HTTPException):  # its token has been revoked since
            return await _signed_in(request, await identify(request.app.state.services, claim), page, "a link")
    revoked = False
    if claim := await tokens.find_sign_in(pool, request.cookies.get(pages.cookie_name(request), "")):
        try:
            await identify(request.app.state.services, claim)
        except HTTPException:
            revoked = True
    if code and claim and not revoked:
        return RedirectResponse(page, 303)
    return pages.render(request, "login.html", None, page=page, spent=bool(code), revoked=revoked)


@router.post("/login", include_in_schema=False, dependencies=[Depends(pages.same_origin)])
async def sign_in(request: Request, token: Annotated[str, Form()] = "", page: Annotated[str, Form()] = "/") -> Response:
    try:
        caller = await identify(request.app.state.services, tokens.Claim(tokens.hashed(token.strip()), None, ""))
    except HTTPException:
        raise HTTPException(403, "That token is not known, or has been revoked.") from None
    if caller.token and (why := roles.refusal(caller.token.role, "GET /")):
        raise HTTPException(403, why)
    return await _signed_in(request, caller, _safe(page), "a token")


async def _signed_in(request: Request, caller: Caller, page: str, means: str) -> Response:
    await audit.note(caller, "signed_in", f"signed in to the dashboard with {means}")
    response = pages.done(request, page)
    response.set_cookie(
        pages.cookie_name(request),
        await tokens.add_sign_in(caller.pool, "cookie", _claim(caller)),
        max_age=int(tokens.LIFE["cookie"].total_seconds()),
        secure=request.url.scheme == "https",
        httponly=True,
        samesite="lax",
    )
    return response


@router.post("/logout", include_in_schema=False)
async def sign_out(request: Request, caller: Called) -> Response:
    await tokens.take_sign_in(caller.pool, "cookie", request.cookies.get(pages.cookie_name(request), ""))
    await audit.note(caller, "signed_out", "signed out of the dashboard")
    response = pages.done(request, "/login", "You are signed out.")
    response.delete_cookie(pages.cookie_name(request))
    return response


@router.get("/", include_in_schema=False)
async def start(caller: Called) -> Response:
    return RedirectResponse(pages.base(caller), 303)
