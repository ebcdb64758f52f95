"""Reading the operator's token for `strop server`."""

import os
from pathlib import Path

from strop.core.safety.strength import LONGEST, weakness
from strop.errors import InputError

_MAKE_ONE = "Make one with `openssl rand -hex 32`."


def token() -> str:
    given, path = os.environ.get("STROP_OPERATOR_TOKEN"), os.environ.get("STROP_OPERATOR_TOKEN_FILE")
    if given and path:
        raise InputError("STROP_OPERATOR_TOKEN and STROP_OPERATOR_TOKEN_FILE are both set. Unset one.")
    if path:
        try:
            with Path(path).open(errors="replace") as file:
                given = file.read(2 * LONGEST)
        except OSError as error:
            raise InputError(f"Cannot read the file that STROP_OPERATOR_TOKEN_FILE names: {error.strerror}.") from None
    elif not given:
        raise InputError(f"Set STROP_OPERATOR_TOKEN to the operator's token, or STROP_OPERATOR_TOKEN_FILE. {_MAKE_ONE}")
    if fault := weakness(given.strip()):
        raise InputError(f"The token in STROP_OPERATOR_TOKEN{'_FILE' if path else ''} {fault}. {_MAKE_ONE}")
    return given.strip()
