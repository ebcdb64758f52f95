"""The addresses, folders and variables that a manifest names for its deliveries, if the operator allows them.

No message here quotes a variable's value, since a webhook's address is all that it takes to post there.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from urllib.parse import urlsplit

from strop import allowances
from strop.core.agent.manifest import Manifest
from strop.core.agent.snapshot import Files
from strop.core.agent.tables import Channel
from strop.core.announce import notices
from strop.core.messages import Ref
from strop.core.safety import addresses
from strop.core.trial import recipes
from strop.core.values import clip
from strop.delivery import git_access
from strop.errors import InputError
from strop.home import Home, cache_folder
from strop.telemetry import secrets


@dataclass(frozen=True)
class Address:
    url: str = field(repr=False)
    must_be_public: bool  # no entry names its host, so it is allowed only if that proves to be on the internet
    key: bytes | None = field(repr=False)


def check(ref: Ref, manifest: Manifest) -> None:
    """Raise InputError for what would fail later, while the owner is there to hear it."""
    for channel in manifest.announce.channels:
        address(channel, ref.workspace)
    if manifest.publish.folder:
        folder(manifest.publish.folder, ref.workspace)
    if manifest.publish.command:
        deploy_variables(ref, manifest.publish.variables)
    if manifest.outcomes and manifest.outcomes.command:
        deploy_variables(ref, manifest.outcomes.variables, "outcomes")
    if manifest.git and manifest.publish.target == "git":
        git_access.token(manifest.git, ref.workspace)


def check_packages(ref: Ref, manifest: Manifest, files: Files) -> None:
    """A patch can add packages by name only, so what a folder is registered with is all that it will name."""
    if found := recipes.packages(manifest, files):
        for url in recipes.addresses_in(found):
            allowances.check_address(ref.workspace, f"{found.source} names {clip(url, 200)}", url, "package")


def address(channel: Channel, workspace: str) -> Address:
    key = f"announce.{channel.service}"
    url = _value(workspace, key, channel.variable, "STROP_ANNOUNCE_VARIABLES").strip()
    secrets.hide(url)
    with _or_else(f"{channel.variable} does not hold an address that starts with https://. Set it again."):
        parts = urlsplit(url)
        if not (url.isascii() and url.isprintable() and " " not in url and parts.hostname and parts.port != 0):
            raise ValueError
    listed = allowances.listed(allowances.ADDRESSES, workspace)
    named = addresses.address_allowed(url.partition("?")[0], listed, "announce")
    public = "public" in listed and parts.scheme == "https" and "@" not in parts.netloc
    if not named and not public:
        raise allowances.refusal(
            workspace, f"`{key}` names {channel.variable}, and that holds an address", allowances.ADDRESSES
        )
    return Address(url, not named, _signing_key(channel.secret, workspace) if channel.secret else None)


def _signing_key(variable: str, workspace: str) -> bytes:
    secret = _value(workspace, "announce.webhook_secret", variable, "STROP_ANNOUNCE_VARIABLES").strip()
    with _or_else(f"{variable} should hold {notices.SHORTEST_SECRET} bytes or more: as text, or as whsec_ and base64."):
        return notices.signing_key(secret)


def folder(named: str, workspace: str) -> Path:
    """Links are followed up to the last part of the path, which is Strop's own link."""
    path = Path(os.path.expanduser(named))  # noqa: PTH111 (pathlib's raises for a user with no home)
    path = Path(os.path.realpath(path.parent)) / path.name
    for own in (Home.current().path, cache_folder()):
        if path.is_relative_to(own.resolve()):
            raise InputError(f"`publish.folder` is {named}, inside Strop's own {own}. Name another folder.")
    allowances.check_folder(workspace, f"`publish.folder` is {named}", path.parent, "STROP_FOLDER_ROOTS")
    return path


def deploy_variables(ref: Ref, names: list[str], table: str = "publish") -> dict[str, str]:
    agent = f"{ref.workspace}/{ref.agent}"
    if not any(fnmatchcase(agent, glob) for glob in allowances.listed("STROP_DEPLOY_AGENTS", ref.workspace)):
        what = f"`{table}.command` would run outside the sandbox for {agent}"
        raise allowances.refusal(ref.workspace, what, "STROP_DEPLOY_AGENTS")
    return {name: _value(ref.workspace, f"{table}.variables", name, "STROP_DEPLOY_VARIABLES") for name in names}


def _value(workspace: str, key: str, variable: str, setting: str) -> str:
    allowances.check_variable(workspace, f"`{key}` names {variable}", variable, setting)
    if not (value := os.environ.get(variable)):
        raise InputError(f"`{key}` names {variable}, which is not set where Strop's worker runs. Set it, and restart.")
    return value


@contextmanager
def _or_else(message: str) -> Iterator[None]:
    try:
        yield
    except ValueError:
        raise InputError(message) from None
