"""The engine's ports in memory, for a cycle with no server.

    agent = MemoryAgent(files, answer)          # answer(files, input) is the agent
    agent.feedback(Feedback(input="I want a refund", expected="billing"))
    finished = await agent.cycle()

Nothing here is sandboxed, so no file of a version is ever run: `answer` reads what it needs from the files.
"""

from strop.engine.memory.agent import MemoryAgent
from strop.engine.memory.cases import MemoryCases
from strop.engine.memory.records import MemoryCheckpoints, MemoryHistory, MemorySpotChecks
from strop.engine.memory.runner import FunctionRunner, MemoryToolResults

__all__ = [
    "FunctionRunner",
    "MemoryAgent",
    "MemoryCases",
    "MemoryCheckpoints",
    "MemoryHistory",
    "MemorySpotChecks",
    "MemoryToolResults",
]
