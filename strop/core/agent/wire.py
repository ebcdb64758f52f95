"""A folder as JSON, the way that it travels over HTTP."""

import base64
import binascii

from strop.core.agent.snapshot import File, Files, check_files, check_size
from strop.core.values import Json
from strop.errors import InputError


def pack(files: Files) -> dict[str, Json]:
    return {
        path: {"content": base64.b64encode(file.content).decode(), "executable": file.executable}
        for path, file in files.items()
    }


def unpack(packed: dict[str, Json]) -> dict[str, File]:
    check_size("", 0, files=len(packed), total=0)
    try:
        files = {
            path: File(base64.b64decode(file["content"], validate=True), bool(file.get("executable")))
            for path, file in packed.items()
        }
    except (binascii.Error, ValueError, TypeError, KeyError):
        raise InputError('Each file is {"content": "<base64>", "executable": false}.') from None
    check_files(files)
    return files
