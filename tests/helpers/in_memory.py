"""The test agents on the engine's in-memory ports: no server, no sandbox, and a scripted model."""

import json
from functools import cache
from types import SimpleNamespace

from strop.core import messages as m
from strop.core.agent.manifest import manifest_of
from strop.core.feedback.items import Feedback
from strop.core.propose.candidates import Choice
from strop.core.trial.gate import Evidence
from strop.engine.memory import MemoryAgent
from strop.errors import RepairError
from tests.helpers.agents import complaints, packed, router
from tests.helpers.modelled import PROMPT

SEEDED = {"name": "router"}  # The name seeds the search, and now and then a seed screens out a good patch.


class ScriptedModel:
    """The engine's model port, answered by a `respond` function such as `ModelServer` takes."""

    def __init__(self, respond):
        self._respond, self.requests = respond, []

    async def ask(self, task, system, user, schema, *, check=None, **_):
        async def attempt(*fault):
            self.requests.append(request := SimpleNamespace(text="\n".join([system, *user, *fault]), task=task))
            reply = schema.model_validate_json(json.dumps(self._respond(request)))
            if check:
                await check(reply)
            return reply

        try:
            return await attempt()
        except RepairError as error:
            return await attempt(str(error))


@cache
def _loaded(files, place):
    """The function at `place`, from a module whose `Path` reads these files."""
    path, name = place.split(":")
    texts = {path: file.text for path, file in files}
    module = {"Path": lambda path: SimpleNamespace(read_text=lambda: texts[path])}
    exec(texts[path].replace("from pathlib import Path", ""), module)
    return module[name]


class LocalAgent(MemoryAgent):
    def __init__(self, folder, model=None):
        files = packed(folder)

        def answer(files, ticket):
            return _loaded(tuple(files.items()), manifest_of(files).entry)(ticket)

        def scorer(files, case, output):
            return _loaded(tuple(files.items()), manifest_of(files).scorer)(case, output)

        self.folder, self.model = folder, model
        super().__init__(files, answer, scorer=scorer if manifest_of(files).scorer_file else None, model=model)

    def send(self, items):
        self.feedback(*(Feedback(**item) for item in items))

    async def improve(self, edits=None):
        """Run a cycle, on the owner's edits if there are any, and gather what it found."""
        snapshot = edits and await self.history.save(packed(self.folder | edits))
        finished = await self.cycle(m.Plan(snapshot=snapshot, by="ann") if edits else None)
        kept, proposal = self.ports.of_cycle(self.cycles), finished.proposal
        files = await self.history.files(proposal.snapshot) if proposal else {}
        return SimpleNamespace(
            proposal=proposal,
            verdict=proposal and proposal.judgement.verdict,
            reason=proposal.judgement.reason if proposal else finished.reason,
            concerns=proposal and "; ".join(proposal.concerns + proposal.judgement.concerns),
            files={path: file.text for path, file in files.items()},
            evidence=await kept.get(Evidence),
            candidates=(await kept.get(Choice) or Choice()).candidates,
        )


def local_router(files=None, **manifest):
    return LocalAgent(router(files, **SEEDED | manifest))


def local_modelled(respond=None, setup=PROMPT, *, model=None, feedback=None, **manifest):
    """As `modelled` makes on a server."""
    kinds = {"topics.txt": None, **setup["kinds"]}
    folder = router(setup["files"], models={"default": "small"}, may_change=kinds, propose=None, **SEEDED | manifest)
    del folder["topics.txt"], folder["learn.py"]
    agent = LocalAgent(folder, model or ScriptedModel(respond))
    agent.send(complaints("refunds") if feedback is None else feedback)
    return agent
