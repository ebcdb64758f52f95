"""Signing in, by a link that works once or by a token, and signing out."""

import re
from typing import Annotated

from fastapi import APIRouter, Depends, Form, HTTPException, Request
from fastapi.responses import RedirectResponse, Response
from pydantic import BaseModel, ConfigDict, Field

from strop.server.context import Called, Caller, admit
from strop.server.dashboard import pages
from strop.store import sign_ins, tokens
from strop.store.sign_ins import Claim

_PAGE = re.compile(r"/w/[!-~]*")  # any other address could lead off the site

router = APIRouter()


class Wanted(BaseModel):
    model_config = ConfigDict(extra="forbid")

    page: str = Field("/", max_length=1_000)


class Link(BaseModel):
    path: str


def _claim(caller: Caller) -> Claim:
    return Claim(caller.token_hash, caller.workspace, caller.name)


def _safe(page: str) -> str:
    return page if _PAGE.fullmatch(page) else "/"


@router.post("/v1/sign-ins")
async def make_link(caller: Called, wanted: Wanted | None = None) -> Link:
    """Make a link that signs one browser in to the dashboard as the caller. It works once, within a day."""
    page = _safe(wanted.page if wanted else "/")
    code = await sign_ins.add(caller.pool, "link", _claim(caller))
    return Link(path=pages.link("/login", code=code, page=page != "/" and page))


@router.get("/login", include_in_schema=False)
async def sign_in_page(request: Request, code: str = "", page: str = "/") -> Response:
    pool, page = request.app.state.services.pool, _safe(page)
    if code and (claim := await sign_ins.take(pool, "link", code)):
        return await _signed_in(request, claim, page)
    if code and await sign_ins.find(pool, request.cookies.get(pages.cookie_name(request), "")):
        return RedirectResponse(page, 303)
    return pages.render(request, "login.html", None, page=page, spent=bool(code))


@router.post("/login", include_in_schema=False, dependencies=[Depends(pages.same_origin)])
async def sign_in(request: Request, token: Annotated[str, Form()] = "", page: Annotated[str, Form()] = "/") -> Response:
    try:
        caller = await admit(request, Claim(tokens.hashed(token.strip()), None, "the owner"))
    except HTTPException as error:
        wrong = "That token is not known, or has been revoked."
        raise HTTPException(403, wrong if error.status_code == 401 else error.detail) from None
    return await _signed_in(request, _claim(caller), _safe(page))


async def _signed_in(request: Request, claim: Claim, page: str) -> Response:
    response = pages.done(request, page)
    response.set_cookie(
        pages.cookie_name(request),
        await sign_ins.add(request.app.state.services.pool, "cookie", claim),
        max_age=int(sign_ins.LIFE["cookie"].total_seconds()),
        secure=request.url.scheme == "https",
        httponly=True,
        samesite="lax",
    )
    return response


@router.post("/logout", include_in_schema=False, dependencies=[Depends(pages.signed_in)])
async def sign_out(request: Request, caller: Called) -> Response:
    await sign_ins.take(caller.pool, "cookie", request.cookies.get(pages.cookie_name(request), ""))
    response = pages.done(request, "/login", "You are signed out.")
    response.delete_cookie(pages.cookie_name(request))
    return response


@router.get("/", include_in_schema=False, dependencies=[Depends(pages.signed_in)])
async def start(caller: Called) -> Response:
    return RedirectResponse(pages.base(caller), 303)
