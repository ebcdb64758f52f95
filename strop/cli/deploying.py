"""`strop server` and `strop worker`: the two processes of a deployment, each in the foreground."""

import ipaddress
from collections.abc import Awaitable, Callable
from enum import StrEnum
from typing import Annotated

import typer

from strop.cli.output import JsonFlag, emit
from strop.errors import InputError

Host = Annotated[str, typer.Option(help="The address to listen on. 0.0.0.0 is all of this machine's.")]
Grace = Annotated[
    int, typer.Option(min=1, max=86_400, metavar="SECONDS", help="How long work under way may go on after SIGTERM.")
]


class Work(StrEnum):
    WORKFLOWS = "workflows"
    TRIALS = "trials"


def server(
    host: Host = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65_535, help="0 picks a free one.")] = 8720,
    trust_proxy: Annotated[
        str,
        typer.Option(
            metavar="ADDRESSES",
            help="Addresses and networks, with commas, whose X-Forwarded-Proto and X-Forwarded-For are believed.",
        ),
    ] = "127.0.0.1,::1",
    grace: Grace = 20,
    as_json: JsonFlag = False,
) -> None:
    """Run the API and the dashboard, on a PostgreSQL and a Temporal of your own. Run more to take more requests.

    It needs STROP_DATABASE_URL, TEMPORAL_ADDRESS, and STROP_OPERATOR_TOKEN or STROP_OPERATOR_TOKEN_FILE.

    Example: strop server --host 0.0.0.0 --port 8720
    """
    from strop.server import owner

    token, proxies = owner.token(), _networks(trust_proxy)

    from strop.server.serving import serve

    def started(url: str) -> None:
        emit(as_json, {"url": url}, f"The API is at {url}.")

    _live(lambda: serve(token, host, port, proxies=proxies, grace=grace, started=started))


def worker(
    only: Annotated[
        Work | None,
        typer.Option(help="`trials` runs owners' code and calls out; `workflows` does the rest. Default: both."),
    ] = None,
    slots: Annotated[int, typer.Option(min=1, max=1_000, help="How many trials it runs at once.")] = 16,
    host: Host = "127.0.0.1",
    port: Annotated[
        int | None,
        typer.Option(min=0, max=65_535, help="Answer /healthz and /readyz here; 0 picks a free one. Default: none."),
    ] = None,
    grace: Grace = 20,
    as_json: JsonFlag = False,
) -> None:
    """Run a worker, on a PostgreSQL and a Temporal of your own. Run more to do more at once.

    It needs STROP_DATABASE_URL and TEMPORAL_ADDRESS.

    Example: strop worker --only trials --slots 8
    """
    from strop.workers.worker import serve

    def started(url: str | None) -> None:
        emit(as_json, {"url": url}, f"The worker is running{f', with its probes at {url}' if url else ''}.")

    _live(lambda: serve(host, port, only=only, slots=slots, grace=grace, started=started))


def _networks(listed: str) -> str:
    entries = [entry.strip() for entry in listed.split(",") if entry.strip()]
    for entry in entries:
        try:
            ipaddress.ip_network(entry)
        except ValueError:
            raise InputError(f"--trust-proxy has {entry!r}. Write an address or a network, as 10.0.0.0/8.") from None
    return ",".join(entries)


def _live(serve: Callable[[], Awaitable[None]]) -> None:
    from strop import connections
    from strop.workers import external

    async def checked() -> None:
        await external.check_both()
        await serve()

    connections.live(checked())
