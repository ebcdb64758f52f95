"""Which workspace a client means. Standard library only."""

import os
import re

_ISSUED = re.compile(r"strop_[\w-]{43}_([A-Za-z0-9][\w.-]{0,63})", re.ASCII)


def of_token(token: str) -> str:
    """A token ends in its workspace's name, so a client knows whose files it keeps before Strop has answered."""
    issued = _ISSUED.fullmatch(token.strip())
    return issued[1] if issued else "default"


def chosen(token: str | None = None) -> str:
    return os.environ.get("STROP_WORKSPACE") or of_token(token or os.environ.get("STROP_TOKEN", ""))
