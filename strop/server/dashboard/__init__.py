"""The dashboard: pages rendered on the server, which ask the API's own functions and so keep its rules."""

from itertools import takewhile
from pathlib import Path

from fastapi import FastAPI, Request
from fastapi.responses import RedirectResponse, Response
from fastapi.staticfiles import StaticFiles

from strop.core.agent.manifest_schema import NAME
from strop.server.dashboard import agents, cycles, knowledge, pages, problems, rating_queue, records, review, sign_in

_TYPED = ("reason", "expected", "comment", "words")


def install(app: FastAPI) -> None:
    app.mount("/static", StaticFiles(directory=Path(__file__).with_name("static")))
    for routes in (sign_in, knowledge, agents, review, problems, cycles, records, rating_queue):
        app.include_router(routes.router)


def wants_a_page(request: Request) -> bool:
    return "text/html" in request.headers.get("accept", "") and not request.url.path.startswith("/v1/")


def error_page(request: Request, status: int, message: str) -> Response:
    if status == 401 and request.method == "GET":
        here = request.url.path + (f"?{request.url.query}" if request.url.query else "")
        return RedirectResponse(pages.link("/login", page=here), 303)
    place = [request.path_params.get(name, "") for name in ("workspace", "agent")]
    names = list(takewhile(NAME.fullmatch, place))
    if request.url.path == "/".join(["/w", *names]):  # the way back must not lead here again
        names = names[:-1]
    form = getattr(request.state, "form", {})
    typed = [
        (name.partition("file:")[2], text)
        for name, text in form.items()
        if (name in _TYPED or name.startswith("file:")) and isinstance(text, str) and text.strip()
    ]
    values = {"status": status, "message": message, "names": names, "typed": typed}
    return pages.render(request, "error.html", None, status_code=status, **values)
