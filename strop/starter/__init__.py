"""What `strop init` writes: a small agent, or a manifest for a project that is there already."""

import json
import re
from importlib import resources

from strop.core.agent.manifest import MANIFEST
from strop.core.agent.snapshot import File
from strop.core.values import clip
from strop.starter.discovery import Findings

MOST_OTHER_ENTRIES = 5

_DRAFT = """\
# `strop init` guessed these from the project's source. Correct them, and then run `strop check`.
name = {name}
purpose = {purpose}  # the judge goes by this
{entries}
scorer = "judge"  # use "answer" if each case has one short right answer, such as a label or a number
# cases = "cases.jsonl"  # ordinary cases, which show what a patch breaks

# Strop changes nothing that is not listed here.
[may_change]
{prompts}
[models]
default = {default}  # writes the patches, and judges the answers
provider = "{provider}"  # of that model: anthropic, openai (any Chat Completions server), bedrock, vertex or foundry
{models}
[publish]
keep_learned = true  # `strop register` merges your edits with what Strop has learned

# The judge reads unrated runs for failures that nobody reports. Each run is one call to the model.
# [scan]
# runs_per_day = 50

[budget]
dollars = 5  # for one cycle
"""


def agent_name(folder_name: str) -> str:
    return re.sub(r"[^A-Za-z0-9._-]+", "-", folder_name).strip("._-")[:64] or "my-agent"


def starter(folder_name: str) -> tuple[str, dict[str, File]]:
    """The agent's name, made from its folder's, and its files."""
    name = agent_name(folder_name)
    sources = (resources.files(__name__) / "files").iterdir()
    return name, {
        source.name: File(source.read_bytes().replace(b"my-agent", name.encode()))
        for source in sources
        if source.is_file()
    }


def draft(name: str, found: Findings) -> dict[str, File]:
    """A manifest for its owner to confirm. Its purpose is the first sentence of the first prompt."""
    opening = " ".join(next(iter(found.prompts.values()), "").split())
    purpose = clip(re.split(r"(?<=[.!?]) ", opening)[0], 200) or "Answer the user's request correctly."
    first, *others = found.entries or [""]
    entries = [
        f"entry = {_quoted(first)}  # input -> output" if first else '# entry = "app.py:answer"  # input -> output',
        *(f"# entry = {_quoted(other)}" for other in others[:MOST_OTHER_ENTRIES]),
    ]
    prompts = "".join(f'{_quoted(key)} = "prompt"\n' for key in found.prompts) or '# "app.py:SYSTEM" = "prompt"\n'
    named = {"name": _quoted(name), "purpose": _quoted(purpose), "entries": "\n".join(entries)}
    # A project that names only OpenAI's models may have no other key.
    only_openai = found.models and not any(model.startswith("claude-") for model in found.models)
    default, provider = (found.models[0], "openai") if only_openai else ("claude-sonnet-5-6", "anthropic")
    named |= {"default": _quoted(default), "provider": provider}
    text = _DRAFT.format(**named, prompts=prompts, models=_own_models(found.models))
    return {MANIFEST: File(text.encode(errors="replace"))}


def _own_models(models: list[str]) -> str:
    """A trial may call only the models that are listed, and OpenAI's only with an address."""
    lines = [f"agent_{number} = {_quoted(model)}  # the agent calls it" for number, model in enumerate(models, 1)]
    if not all(model.startswith("claude-") for model in models):
        lines.append('openai_base_url = "https://api.openai.com/v1"  # where its calls through the OpenAI SDK go')
    return "".join(f"{line}\n" for line in lines)


def advice(found: Findings) -> list[str]:
    """What the owner still has to do to the project's own files."""
    notes = list(found.notes)
    if not found.prompts and not notes:
        notes.append("No prompt was found. List what Strop may change under [may_change].")
    if not found.entries:
        notes.append(
            "No entry was found, and without one Strop cannot test a patch. Write a function that takes the input and "
            "returns the output, both as JSON values, and name it as `entry`."
        )
    if found.calls_a_model and not found.models:
        notes.append(
            'List each model that the agent calls under [models], as in agent = "NAME", since a trial may call no '
            "other. Calls through the OpenAI SDK need `openai_base_url` there too."
        )
    if name := next((key.rpartition(":")[2] for key in found.prompts if ".py:" in key), None):
        notes.append(
            f'To serve what Strop publishes, call strop.prompt("{name}", {name}) in each run, inside '
            "`with agent.run(...)`. Most frameworks take a function in place of the prompt."
        )
    return notes


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")
