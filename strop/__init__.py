"""Strop makes an AI agent better from its own feedback, and keeps it from getting worse."""

__version__ = "0.2.0"
__all__ = ["Agent", "AsyncAgent", "Graph", "Run", "fill", "model", "prompt", "recording", "step", "tool"]

# Agents import this package in every sandbox that starts, so each name loads on first use.
_MODULES = {
    "Agent": "strop.client.agent",
    "AsyncAgent": "strop.client.agent",
    "Graph": "strop.graph",
    "Run": "strop.client.run",
    "evaluate": "strop.local.evaluation",
    "fill": "strop.client.rules",
    "model": "strop.client.models",
    "optimize": "strop.local.optimize_function",
    "prompt": "strop.client.prompts",
    "recording": "strop.client.replay",
    "step": "strop.client.steps",
    "tool": "strop.client.tools",
}

TYPE_CHECKING = False
if TYPE_CHECKING:
    from strop.client.agent import Agent, AsyncAgent
    from strop.client.models import model
    from strop.client.prompts import prompt
    from strop.client.replay import recording
    from strop.client.rules import fill
    from strop.client.run import Run
    from strop.client.steps import step
    from strop.client.tools import tool
    from strop.graph import Graph
    from strop.local.evaluation import evaluate as evaluate
    from strop.local.optimize_function import optimize as optimize
else:

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module 'strop' has no attribute {name!r}")
        from importlib import import_module
        from importlib.util import find_spec

        if _MODULES[name].startswith("strop.local.") and not find_spec("strop.local"):
            raise AttributeError(f'strop.{name} needs the full package, and not only the client: pip install "git+URL"')
        found = globals()[name] = getattr(import_module(_MODULES[name]), name)
        return found

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
