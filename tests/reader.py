"""Someone who types what a page of the manual says, against the session's Strop."""

import re
import subprocess
import sys

from tests import manual
from tests.stack import STROP

# These would install, stop the Strop that all tests share, or set a key.
LEFT_OUT = re.compile(r"(?m)^(scripts/|strop down|export ).*\n")


class Reader:
    def __init__(self, stack, folder, workspace="default"):
        self.folder = folder
        self.env = stack.env | {"STROP_WORKSPACE": workspace, "PATH": f"{STROP.parent}:{stack.env['PATH']}"}
        (folder / ".venv").symlink_to(sys.prefix)

    def type(self, script):
        command = ["sh", "-ec", LEFT_OUT.sub("", script)]
        done = subprocess.run(command, cwd=self.folder, env=self.env, capture_output=True, text=True, timeout=240)
        assert done.returncode == 0, f"{script}\n{done.stdout}\n{done.stderr}"
        return done.stdout

    def follow(self, page, replacing=None):
        """Type each shell block, and return all that is printed. An `output` block must be in what the last printed."""
        printed = []
        for language, text in manual.blocks(manual.ROOT / page, "sh", "text output"):
            if language == "sh":
                for old, new in (replacing or {}).items():
                    text = text.replace(old, new)
                printed.append(self.type(text))
            else:
                assert [line for line in text.splitlines() if line not in printed[-1]] == [], printed[-1]
        return "".join(printed)
