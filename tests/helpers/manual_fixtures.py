"""The agents, files and records that the manual's pages speak of, for a reader who has followed the README.

Each `set_` method prepares one page, and returns the arguments for `Reader.follow`.
"""

import asyncio
import shutil
import subprocess
from itertools import count

import openpyxl

from strop import folders
from strop.store import database
from tests.helpers import manual
from tests.helpers.agents import Agent, jsonl, router, toml, topics, write

SKILL = "---\nname: billing\ndescription: Answer one who was charged wrongly.\n---\nApologise, and refund.\n"
FILES = {
    "ratings.csv": "Ticket,output,rating\nMy login fails,account,5\n",
    "tickets.csv": "Ticket,expected\nMy parcel is wet,shipping\n",
    "suite.jsonl": jsonl([{"input": "Where is my parcel?", "expected": "shipping"}]),
    "skills/billing/SKILL.md": SKILL,
}
ONE_CASE = {"cases.jsonl": jsonl([{"input": "billing 1", "expected": "billing"}])}
_rules = count()


def add_a_rule(_):
    """The model's answer to `strop tell`."""
    edit = {"file": "rules.md", "action": "add", "slot": "conduct", "rule": "", "reason": "asked for"}
    return {"edits": [edit | {"text": f"Keep answers under {50 + next(_rules)} words."}], "explanation": "As told."}


class Office:
    def __init__(self, stack, api, reader, model):
        self.stack, self.api, self.reader, self.folder = stack, api, reader, reader.folder
        self._models = {"default": "claude-sonnet-5-6", "base_url": model.url}
        self.new_database = None  # the fixture, which lasts for one test
        self.agents = {"router": Agent(api, "router", {})}
        write(FILES, self.folder)
        book = openpyxl.Workbook()
        for row in (("input", "expected"), ("Send my invoice", "billing")):
            book.active.append(row)
        book.save(self.folder / "ratings.xlsx")
        api.send_runs("router", [{"id": "ticket-4711", "version": 2, "input": "I want a refund", "output": "billing"}])

    def _agent(self, name, files=None, **manifest):
        if name not in self.agents:
            self.agents[name] = Agent.register(self.api, router(ONE_CASE | (files or {}), name=name, **manifest))
        return self.agents[name]

    def _case(self):
        return self.api.cases("router", search="refund")["items"][0]["id"]

    def set_announcements(self):
        write(router(ONE_CASE, name="announcer"), self.folder / "my-agent")
        return {}

    def set_backup(self):
        """The session's own database holds what every other test has left, so this is an empty one."""

        async def migrated(url):
            await (await database.connect(url)).close()
            return url

        env = self.reader.env
        steps = {
            "strop backup": lambda: env.update(STROP_DATABASE_URL=asyncio.run(migrated(self.new_database()))),
            "strop restore": lambda: env.update(STROP_DATABASE_URL=self.new_database()),
            "strop up": lambda: env.pop("STROP_DATABASE_URL", None),
            "strop token": lambda: env.pop("STROP_DATABASE_URL", None),
        }
        return {"before": steps}

    def set_claude_code(self, project="my-project"):
        """The command would write a manifest that names the hosted API, so this one is there already."""
        name = f"skills-of-{project.strip('.') or 'the-office'}"
        manifest = {"name": name, "may_change": {"*/SKILL.md": "skill"}, "models": self._models}
        write({"strop.toml": toml(manifest), "billing/SKILL.md": SKILL}, self.folder / project / ".claude/skills")
        return {}

    def set_debugging(self):
        return {"replacing": {"history bot": "history router"}}

    def set_git(self):
        write(router(ONE_CASE, name="merged"), self.folder / "agents/router")
        return {}

    def set_node_client(self):
        token = self.api.issue_token("router", name="node", role="report")["token"]
        program = manual.ROOT / "examples/node-client/main.mjs"
        places = {"URL=...": f"URL={self.stack.url}", "TOKEN=...": f"TOKEN={token}"}
        return {"replacing": places | {"main.mjs AGENT": f"{program} router"}}

    def set_records(self):
        return {"replacing": {"CASE": self._case()}}

    def set_retention(self):
        self.api.send_runs("router", [{"id": "theirs", "subject": "customer-4711", "input": "Is my order on its way?"}])
        return {}

    def set_serve(self):
        """The reader is the agent here, in its version's folder and with its token."""
        agent, state = self._agent("monitor"), self.folder / "state"
        write(agent.folder, self.folder / "served")
        state.mkdir()
        token = self.api.issue_token(agent.name, name="itself", role="propose")["token"]
        given = f"export STROP_STATE={state} STROP_AGENT=monitor STROP_URL={self.stack.url} STROP_TOKEN={token}"
        edit = f"printf '{topics('refund')['topics.txt']!s}' > {state}/draft/topics.txt".replace("\n", "\\n")
        return {"replacing": {"cp -r": f"cd served\n{given}\ncp -r", "# then edit the draft": f"&& {edit}"}}

    def set_skills(self):
        files = {"rules.md": "## conduct\n- Be kind.\n", "skills/billing/SKILL.md": SKILL}
        self._agent("helpdesk", files, may_change={"rules.md": "rules", "skills/**/*.md": "skill"}, models=self._models)
        return {}

    set_telling = set_skills

    def set_telemetry(self):
        shutil.copy(self.stack.home / "token", self.folder)
        return {"replacing": {"http://127.0.0.1:8720": self.stack.url}}

    def set_triggers(self):
        self._agent("monitor")
        self._agent("forecaster", outcomes={"after": "24h"})
        return {}

    def set_commands(self):
        """The examples are no story, so each that needs a proposal or a rollout is given one."""
        for prepare in (self.set_triggers, self.set_skills, lambda: self.set_claude_code(".")):
            prepare()
        shutil.rmtree(self.folder / "my-agent", ignore_errors=True)
        agent, own, lines = self.agents["router"], self.folder / "router", count()

        def edit():
            learned = self.api.files("router")[1]["examples.jsonl"].text
            more = jsonl({"input": f"Invoice {next(lines)}", "output": "billing"} for _ in range(8))
            (own / "examples.jsonl").write_text(learned + more)
            return folders.read_folder(own)

        def have_a_proposal():
            agent.rest()
            agent.ask("promote", all=True)
            self.api.improve("router", edit())
            assert agent.rest()["phase"] == "awaiting_approval"

        manifest = (own / "strop.toml").read_text().replace('"24h"', '"0s"').replace("stages = []", "stages = [10]")
        (own / "strop.toml").write_text(manifest)
        self.api.register(edit(), force=True)
        agent.ask("promote", all=True)

        def commit():
            author = "-c user.name=a -c user.email=a@example.com"
            for words in ("init -qb main", "add .", f"{author} commit -qm base"):
                subprocess.run(["git", *words.split()], cwd=self.folder / "my-agent", check=True)

        steps = {
            "strop eval": commit,
            "strop connect": lambda: self.api.stop_watches("router"),
            "strop propose": edit,
            "strop reject": have_a_proposal,
            "strop promote": lambda: self.api.register(edit()),
        }
        named = {"watch support": "watch router", "3f2a9c0d1b7e4a5f8c6d": self._case()}
        return {"replacing": named, "before": steps | self.set_backup()["before"]}
