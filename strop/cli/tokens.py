"""The command that makes, lists and revokes tokens."""

from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

import typer

from strop.cli.common import connect
from strop.cli.output import JsonFlag, emit, note, table
from strop.core.values import Json, clip
from strop.errors import InputError, NotFoundError

if TYPE_CHECKING:
    from strop.client.api import Api

Action = StrEnum("Action", ["create", "list", "revoke"])
Role = StrEnum("Role", ["report", "propose", "read", "approve", "admin"])


def token(
    action: Annotated[Action, typer.Argument(metavar="create|list|revoke", show_default=False)],
    name: Annotated[
        str | None,
        typer.Argument(metavar="[NAME]", help="Who holds it, for the audit log. `revoke` also takes an id."),
    ] = None,
    role: Annotated[Role | None, typer.Option(help="What a new token may do.")] = None,
    agent: Annotated[str | None, typer.Option(help="The one agent that a `report` or `propose` token is for.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Make, list or revoke the workspace's tokens.

    Example: strop token create helpdesk --role report --agent router
    """
    if action != "create" and (role or agent is not None):
        raise InputError("--role and --agent go with `strop token create`.")
    if action == "list" and name is not None:
        raise InputError("`strop token list` takes no name.")
    if action != "list" and not name:
        raise InputError(f"Say whose token it is: `strop token {action} NAME`.")
    if action == "create" and not role:
        raise InputError(f"Say what the token may do, with --role: {', '.join(Role)}.")
    with connect() as api:
        if name is None:
            found = api.tokens()
            emit(as_json, found, _listed(found))
        elif role:
            issued = api.issue_token(agent, name=name, role=role)
            emit(as_json, issued, issued["token"])
            if not as_json:
                note(f"Give this to {issued['name']} as STROP_TOKEN. It is not shown again. Its id is {issued['id']}.")
        else:
            revoked = api.revoke_token(_id_of(api, name))
            emit(as_json, revoked, f"The token {revoked['id']} of {revoked['name']} is revoked.")


def _listed(tokens: list[Json]) -> str:
    rows = [
        (
            *(each["id"], each["name"], each["role"], each["agent"] or "all"),
            f"{each['created_at'][:10]} by {each['created_by']}",
            f"revoked {each['revoked_at'][:10]}" if each["revoked_at"] else "",
        )
        for each in tokens
    ]
    none = "This workspace has no token. Make one with `strop token create NAME --role ROLE`."
    return table([("ID", "NAME", "ROLE", "AGENT", "MADE", ""), *rows]) if rows else none


def _id_of(api: "Api", name: str) -> str:
    """Two tokens share a name while one replaces the other."""
    tokens = api.tokens()
    if any(each["id"] == name for each in tokens):
        return name
    ids: list[str] = [each["id"] for each in tokens if each["name"] == name and not each["revoked_at"]]
    if not ids:
        raise NotFoundError(f"No token in use has the name or id {clip(name, 30)!r}. `strop token list` shows them.")
    if len(ids) > 1:
        raise InputError(f"{name} has several tokens: {', '.join(ids)}. Give the id of one.")
    return ids[0]
