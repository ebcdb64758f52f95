"""Whether the operator allows a manifest's repository, and the token that opens it."""

import os

from strop import allowances
from strop.core.agent.tables import Git
from strop.errors import InputError


def check_allowed(settings: Git, workspace: str) -> None:
    for key, url in (("repository", settings.repository), ("api_url", settings.github and settings.api_url)):
        if url:
            allowances.check_address(workspace, f"`git.{key}` is {url}", url, "git")
    if variable := settings.token_variable:
        allowances.check_variable(workspace, f"`git.token_env` is {variable}", variable, "STROP_GIT_TOKEN_VARIABLES")


def token(settings: Git, workspace: str) -> str:
    """Empty if none is named. Raises InputError if the settings are not allowed, or the token is not there."""
    check_allowed(settings, workspace)
    if not (variable := settings.token_variable):
        return ""
    if not (found := os.environ.get(variable, "").strip()):
        raise InputError(f"{variable} is not set where Strop's worker runs. Set it to a token, and restart Strop.")
    if not (found.isascii() and found.isprintable()):
        raise InputError(f"{variable} holds a line break or another character that no token has. Set it again.")
    return found
