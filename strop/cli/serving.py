"""`strop up`, `strop down` and `strop dashboard`."""

import signal
import time
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from strop.cli.common import connect
from strop.cli.output import JsonFlag, emit, note, working
from strop.errors import StropError
from strop.home import Home

if TYPE_CHECKING:
    from strop.workers.embedded import Addresses
    from strop.workers.logs import Reader


def up(
    detach: Annotated[bool, typer.Option("--detach", "-d", help="Leave it running in the background.")] = False,
    port: Annotated[
        int | None,
        typer.Option(help="The API's port; 0 picks free ports. Default: the last one used, or 8720."),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Start Temporal, PostgreSQL, a worker and the API.

    State is kept in STROP_HOME. With TEMPORAL_ADDRESS or STROP_DATABASE_URL set, that server is used instead.

    Example: strop up --detach
    """
    from strop.client.api import Api
    from strop.workers import embedded, logs

    home = Home.current()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that it cleans up as Ctrl-C does.
    worker_log = logs.Reader(home, "worker")
    with working("Starting"):
        addresses = embedded.up(home, port, tied=not detach)
    following = not detach and not addresses.already_running
    try:
        with Api.of_home(home) as api:
            link = api.sign_in_link()
        shown = {**asdict(addresses), "dashboard": link, "home": str(home.path)}
        emit(as_json, shown, _describe(home, addresses, link, following))
        if following:
            _follow(home, worker_log)
    except KeyboardInterrupt:
        if not following:
            raise
        with working("Stopping"):
            embedded.down(home)
    if following:
        note("Strop has stopped.")


def down(as_json: JsonFlag = False) -> None:
    """Stop everything that `strop up` started. The state is kept.

    Example: strop down
    """
    from strop.workers import embedded

    with working("Stopping"):
        stopped = embedded.down(Home.current())
    emit(as_json, {"stopped": stopped}, "Strop has stopped." if stopped else "Strop was not running.")


def dashboard(
    agent: Annotated[str | None, typer.Argument(metavar="[AGENT]", help="Default: the list of agents.")] = None,
    show: Annotated[bool, typer.Option("--open", help="Open it in your browser.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Print a link that signs one browser in to the dashboard. It works once, within a day.

    Example: strop dashboard --open
    """
    with connect() as api:
        status = agent and api.status(agent)
        link = api.sign_in_link(f"/w/{status['workspace']}/{status['agent']}" if status else "/")
    emit(as_json, {"dashboard": link}, link)
    if show:
        import webbrowser

        if not webbrowser.open(link):
            note("No browser was found. Open the link yourself.")


def _describe(home: Home, addresses: "Addresses", link: str, following: bool) -> str:
    lines = [
        "Strop is already running." if addresses.already_running else "Strop is running.",
        f"  Dashboard    {link}",
        f"  API          {addresses.url}",
        f"  Temporal     {addresses.temporal_address}",
        *([f"  Temporal UI  {addresses.temporal_ui}"] if addresses.temporal_ui else []),
        f"  Home         {home.path}",
        "Press Ctrl-C to stop it." if following else "Stop it with `strop down`.",
    ]
    return "\n".join(lines)


def _follow(home: Home, log: "Reader") -> None:
    """Show the log until the home is stopped from elsewhere."""
    from strop.workers import embedded

    while embedded.is_running(home):
        for line in log.new_lines():
            note(line)
        time.sleep(0.2)
    if home.address_file.exists():  # An orderly stop removes it first.
        embedded.down(home)
        raise StropError("The supervisor was killed, so Strop has stopped. Run `strop up` to start it again.")
