"""One module for each way of making a patch."""

from strop.core.agent.manifest import Manifest
from strop.core.agent.snapshot import Files
from strop.proposers import command, examples, mechanic, parameters
from strop.proposers.base import Proposer

NONE_FITS = (
    "no proposer fits this agent: add [models], an `examples` file, bounds under [parameters], or `propose.command`"
)


def fitting(manifest: Manifest, files: Files) -> dict[str, Proposer]:
    """The cheapest first. Each works on what those before it made."""
    if manifest.propose.command:
        return {"command": command.propose}
    every = [
        ("examples", examples.propose, examples.targets(manifest, files)),
        ("parameters", parameters.propose, manifest.parameters and manifest.runnable),
        ("mechanic", mechanic.propose, mechanic.kinds(manifest, files)),
    ]
    return {name: propose for name, propose, fits in every if fits}
