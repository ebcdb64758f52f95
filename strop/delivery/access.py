"""What the operator lets a manifest reach: variables, addresses, folders and commands.

No message here quotes a variable's value, since a webhook's address is all that it takes to post there.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from urllib.parse import urlsplit

from strop.core import notices, spending
from strop.core.manifest import Manifest
from strop.core.messages import Ref
from strop.core.tables import Channel
from strop.delivery import git_access
from strop.errors import InputError
from strop.home import Home, cache_folder
from strop.telemetry import secrets

DEFAULTS = {
    "STROP_ANNOUNCE_URLS": "https://hooks.slack.com,https://discord.com,public,loopback",
    "STROP_ANNOUNCE_VARIABLES": "*WEBHOOK*,*SLACK*,*DISCORD*,!STROP_*,!TEMPORAL_*,!AWS_*",
    "STROP_DEPLOY_AGENTS": "",
    "STROP_DEPLOY_VARIABLES": "*,!STROP_*,!TEMPORAL_*,!PG*,!ANTHROPIC_*,!OPENAI_*,!OTEL_*",
    "STROP_FOLDER_ROOTS": "/",
}


@dataclass(frozen=True)
class Address:
    url: str = field(repr=False)
    must_be_public: bool  # no entry names its host, so it is allowed only if that proves to be on the internet
    key: bytes | None = field(repr=False)


def check(ref: Ref, manifest: Manifest) -> None:
    """Raise InputError for what would fail later, while the owner is there to hear it."""
    for channel in manifest.announce.channels:
        address(channel)
    if manifest.publish.folder:
        folder(manifest.publish.folder)
    if manifest.publish.command:
        deploy_variables(ref, manifest.publish.variables)
    if manifest.outcomes and manifest.outcomes.command:
        deploy_variables(ref, manifest.outcomes.variables, "outcomes")
    if manifest.git and manifest.publish.target == "git":
        git_access.token(manifest.git)


def address(channel: Channel) -> Address:
    key = f"announce.{channel.service}"
    url = _value(key, channel.variable, "STROP_ANNOUNCE_VARIABLES").strip()
    secrets.hide(url)
    with _or_else(f"{channel.variable} does not hold an address that starts with https://. Set it again."):
        parts = urlsplit(url)
        if not (url.isascii() and url.isprintable() and " " not in url and parts.hostname and parts.port != 0):
            raise ValueError
    allowed, bare = _setting("STROP_ANNOUNCE_URLS"), url.partition("?")[0]
    named = spending.url_allowed(bare, allowed)
    public = "public" in _entries("STROP_ANNOUNCE_URLS") and parts.scheme == "https" and "@" not in parts.netloc
    if not named and not public:
        raise refusal(f"`{key}` names {channel.variable}, and that holds an address", "STROP_ANNOUNCE_URLS")
    return Address(url, not named, _signing_key(channel.secret) if channel.secret else None)


def _signing_key(variable: str) -> bytes:
    secret = _value("announce.webhook_secret", variable, "STROP_ANNOUNCE_VARIABLES").strip()
    with _or_else(f"{variable} should hold {notices.SHORTEST_SECRET} bytes or more: as text, or as whsec_ and base64."):
        return notices.signing_key(secret)


def folder(named: str) -> Path:
    """Links are followed up to the last part of the path, which is Strop's own link."""
    path = Path(os.path.expanduser(named))  # noqa: PTH111 (pathlib's raises for a user with no home)
    path = Path(os.path.realpath(path.parent)) / path.name
    for own in (Home.current().path, cache_folder()):
        if path.is_relative_to(own.resolve()):
            raise InputError(f"`publish.folder` is {named}, inside Strop's own {own}. Name another folder.")
    roots = [Path(root).expanduser().resolve() for root in _setting("STROP_FOLDER_ROOTS").split(os.pathsep) if root]
    if not any(path.parent.is_relative_to(root) for root in roots):
        raise refusal(f"`publish.folder` is {named}", "STROP_FOLDER_ROOTS")
    return path


def deploy_variables(ref: Ref, names: list[str], table: str = "publish") -> dict[str, str]:
    agent = f"{ref.workspace}/{ref.agent}"
    if not any(fnmatchcase(agent, glob) for glob in _entries("STROP_DEPLOY_AGENTS")):
        raise refusal(f"`{table}.command` would run outside the sandbox for {agent}", "STROP_DEPLOY_AGENTS")
    return {name: _value(f"{table}.variables", name, "STROP_DEPLOY_VARIABLES") for name in names}


def refusal(what: str, setting: str) -> InputError:
    # An operator may have listed whole webhook addresses.
    now = "" if setting == "STROP_ANNOUNCE_URLS" else f" (now {_setting(setting) or 'empty'})"
    return InputError(f"{what}, which this Strop does not allow. Its operator can add it to {setting}{now}.")


def _value(key: str, variable: str, setting: str) -> str:
    if not spending.variable_allowed(variable, _setting(setting)):
        raise refusal(f"`{key}` names {variable}", setting)
    if not (value := os.environ.get(variable)):
        raise InputError(f"`{key}` names {variable}, which is not set where Strop's worker runs. Set it, and restart.")
    return value


def _setting(name: str) -> str:
    return os.environ.get(name) or DEFAULTS[name]


def _entries(name: str) -> list[str]:
    return _setting(name).replace(",", " ").split()


@contextmanager
def _or_else(message: str) -> Iterator[None]:
    try:
        yield
    except ValueError:
        raise InputError(message) from None
