"""What the operator lets a manifest reach: addresses, variables, folders and commands.

Each is asked when a folder is checked or registered, and again at every use.
"""

import os
from pathlib import Path

from strop.core import addresses
from strop.errors import InputError

ADDRESSES = "STROP_ALLOWED_ADDRESSES"

DEFAULTS = {
    ADDRESSES: "vendors",
    "STROP_MODEL_KEY_VARIABLES": "ANTHROPIC_API_KEY,OPENAI_API_KEY",
    "STROP_ANNOUNCE_VARIABLES": "*WEBHOOK*,*SLACK*,*DISCORD*,!STROP_*,!TEMPORAL_*,!AWS_*",
    "STROP_GIT_TOKEN_VARIABLES": "GIT*TOKEN*,GH_*TOKEN*",
    "STROP_DEPLOY_AGENTS": "",
    "STROP_DEPLOY_VARIABLES": "",
    "STROP_FOLDER_ROOTS": "",
    "STROP_WATCH_ROOTS": "",
}
# What `strop up` puts in their place: there, the operator and the agents' owner are one person.
ONE_USER = {
    ADDRESSES: "vendors,loopback,file,public,packages",
    "STROP_MODEL_KEY_VARIABLES": "*KEY*,*TOKEN*,!STROP_*,!TEMPORAL_*,!AWS_*,!*SECRET*",
    "STROP_DEPLOY_VARIABLES": "*,!STROP_*,!TEMPORAL_*,!PG*,!ANTHROPIC_*,!OPENAI_*,!OTEL_*",
    "STROP_FOLDER_ROOTS": "/",
    "STROP_WATCH_ROOTS": "/",
}


def setting(name: str) -> str:
    return os.environ.get(name) or (DEFAULTS | ONE_USER)[name]


def listed(name: str) -> list[str]:
    return addresses.entries(setting(name))


def check_address(what: str, url: str, use: addresses.Use) -> None:
    """`what` opens the error's sentence, in this function and those below."""
    if not addresses.address_allowed(url, setting(ADDRESSES), use):
        raise refusal(what, ADDRESSES)


def check_variable(what: str, variable: str, name: str) -> None:
    if not addresses.variable_allowed(variable, setting(name)):
        raise refusal(what, name)


def check_folder(what: str, real: Path, name: str) -> None:
    """The caller has followed the links in `real`."""
    roots = [Path(root).expanduser().resolve() for root in setting(name).split(os.pathsep) if root]
    if not any(real.is_relative_to(root) for root in roots):
        raise refusal(what, name)


def refusal(what: str, name: str) -> InputError:
    # An operator may have listed a webhook's whole address, which is all that it takes to post there.
    shown = ["…" if name == ADDRESSES and entry.count("/") > 2 else entry for entry in listed(name)]
    return InputError(
        f"{what}, which this Strop does not allow. "
        f"Its operator can add it to {name} (now {','.join(shown) or 'empty'}) and restart it."
    )
