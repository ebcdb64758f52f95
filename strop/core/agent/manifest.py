"""`strop.toml`: what an agent is, what may change in it, and on what terms."""

import re
from functools import lru_cache
from posixpath import normpath
from typing import Literal, Self

from pydantic import Field, ValidationError, field_validator, model_validator

from strop.core import pacing
from strop.core.agent.constants import Module, split_key
from strop.core.agent.manifest_schema import (
    Above,
    Announce,
    Bounds,
    Budget,
    Command,
    Fitness,
    Function,
    Git,
    Introspect,
    Kind,
    Knowledge,
    Lessons,
    Limits,
    Models,
    Name,
    Outcomes,
    Path,
    Pattern,
    Price,
    Propose,
    Publish,
    Rollout,
    Scan,
    Search,
    Table,
    Tools,
    Trial,
    Trigger,
    function_name,
)
from strop.core.agent.snapshot import Files
from strop.core.messages import Policy
from strop.core.safety.parse_limits import load_toml
from strop.core.text_encodings import decode, unpasted
from strop.core.trial.scorers import SCORERS
from strop.core.validation import nearest, problems
from strop.errors import InputError, TooLargeError

MANIFEST = "strop.toml"
# In a version that was gathered by `root` or `include`: the folder, under the root, that held the manifest.
ORIGIN = ".strop-origin"
MAX_MANIFEST_BYTES = 256 * 2**10


class Manifest(Table):
    name: Name
    purpose: str = ""
    entry: Function | None = None
    command: Command | None = None
    messages: bool = False  # the agent takes a list of messages
    history: Literal["json", "text"] = "json"  # how an earlier turn that is not text stands in that list
    root: Above = "."
    include: list[Path] | None = None
    setup: Command | None = None
    cases: Path | None = None
    cases_map: list[str] = Field(default=[])  # as `strop import --map` takes them
    scorer: str = "exact"
    extract: Pattern | None = None
    rubric: str | None = None
    abstentions: list[Pattern] = Field(default=[])
    check: Command | None = None
    may_change: dict[Path, Kind]
    models: Models | None = None
    parameters: dict[Path, dict[str, Bounds]] = Field(default={})  # by file, then by dotted name
    tools: Tools = Tools()
    knowledge: Knowledge = Knowledge()
    trigger: Trigger = Trigger()
    outcomes: Outcomes | None = None
    propose: Propose = Propose()
    search: Search = Search()
    fitness: Fitness = Fitness()
    lessons: Lessons = Lessons()
    introspect: Introspect = Introspect()
    scan: Scan | None = None
    announce: Announce = Announce()
    publish: Publish = Publish()
    git: Git | None = None
    rollout: Rollout = Rollout()
    trial: Trial = Trial()
    limits: Limits = Limits()
    budget: Budget = Budget()
    prices: dict[str, Price] = Field(default={})  # by model

    @field_validator("scorer")
    @classmethod
    def _known_scorer(cls, scorer: str) -> str:
        if scorer in SCORERS:
            return scorer
        if ":" in scorer or ".py" in scorer:
            return function_name(scorer)
        raise ValueError(f'cannot be {scorer!r}. {nearest(scorer, SCORERS)} Or name yours: "score.py:score".')

    @model_validator(mode="after")
    def _runs_one_way(self) -> Self:
        if self.entry and self.command:
            raise ValueError("`entry` and `command` are both set. Keep one.")
        kinds = set(self.may_change.values())
        if not self.runnable and not (kinds and kinds <= {"skill", "prompt"}):
            raise ValueError('`entry` is missing. Add entry = "agent.py:answer", or command = ["node", "agent.js"].')
        return self

    @model_validator(mode="after")
    def _has_what_it_relies_on(self) -> Self:
        if self.extract and not (self.scorer in SCORERS and SCORERS[self.scorer].score):
            raise ValueError(f'`extract` does nothing with the scorer "{self.scorer}". Remove it, or use "answer".')
        if self.scorer == "judge" and not self.models:
            raise ValueError('`scorer` is "judge", which needs a model. Add [models] with `default`.')
        if self.scorer == "judge" and not (self.rubric or self.purpose):
            raise ValueError('`scorer` is "judge", which needs something to judge by. Add `purpose` or `rubric`.')
        if self.scan and self.scan.runs_per_day and not self.models:
            raise ValueError("[scan] needs a model. Add [models] with `default`, or runs_per_day = 0 for rules only.")
        if self.publish.target == "git" and not self.git:
            raise ValueError('`publish.target` is "git", which needs a repository. Add [git] with `repository`.')
        for name in self.rollout.limits:
            if name not in (known := ["error_rate", "time", "cost", "tokens", *self.fitness.metrics]):
                raise ValueError(f"`rollout.limits` names `{name}`, which runs do not measure. {nearest(name, known)}")
        for word in self.publish.command or ():
            if normpath(word) in self.may_change:
                raise ValueError(
                    f"`publish.command` names {word}, which `may_change` lists. No patch may change the command's "
                    "own files. To deploy that file, read it from $STROP_VERSION_DIR."
                )
        for word in self._fetches or ():
            if normpath(word) in self.may_change:
                raise ValueError(f"`outcomes.command` names {word}, which `may_change` lists. No patch may change it.")
        for path in self.parameters:
            if self.kind_of(path) != "parameters":
                raise ValueError(f'`parameters` has bounds for {path}. Add "{path}" = "parameters" to [may_change].')
        return self

    @property
    def referees(self) -> set[str]:
        """Files of the commands that make, test or deploy patches. No wildcard in `may_change` opens them."""
        steps = self.propose
        commands = (self.check, steps.command, steps.analysis, steps.judge, steps.mechanic, self.publish.command)
        return {
            normpath(word) for command in (*commands, self._fetches) for word in command or ()
        } - self.may_change.keys()

    @property
    def _fetches(self) -> list[str] | None:
        return self.outcomes.command if self.outcomes else None

    @property
    def decides_apart(self) -> bool:
        """Whether the owner has named someone other than the analyst to decide if a change is worth making."""
        return bool(self.propose.judge or (self.models and self.models.judge and self.scorer != "judge"))

    @property
    def runnable(self) -> bool:
        return bool(self.entry or self.command) or self.uses_skill_runner

    @property
    def of_skills(self) -> bool:
        """Whether the agent is one skill or a library of them, perhaps with prompts that they share."""
        return set(self.may_change.values()) - {"prompt"} == {"skill"}

    @property
    def grades_results(self) -> bool:
        return self.of_skills and self.models is not None

    @property
    def uses_skill_runner(self) -> bool:
        return self.grades_results and not (self.entry or self.command)

    @property
    def entry_file(self) -> str | None:
        return self.entry and self.entry.rpartition(":")[0]

    @property
    def scorer_file(self) -> str | None:
        return self.scorer.rpartition(":")[0] or None

    @property
    def stages(self) -> list[int]:
        """Only the SDK can split traffic. Every other target holds one version at a time."""
        return self.rollout.stages if self.publish.target == "sdk" else []

    @property
    def is_read_by_runs(self) -> bool:
        """Whether a patch takes effect only if runs read their version. Every other target deploys the files."""
        return self.publish.target == "sdk" and bool(self.may_change)

    def stage_sizes(self) -> list[pacing.Size]:
        """The last is the watch's."""
        policy, terms = self.policy(), self.rollout
        times = self._stage_times()
        return [
            pacing.Size(
                share=policy.share(stage),
                runs=terms.stage_runs if stage < len(self.stages) else terms.watch_runs,
                least_time=policy.least_time(stage),
                time=times[stage] if times else None,
            )
            for stage in range(len(self.stages) + 1)
        ]

    def _stage_times(self) -> list[float]:
        watched = Policy(stages=self.stages, control=self.rollout.control).share(len(self.stages))
        return pacing.split(self.rollout.within, [*self.stages, watched]) if self.rollout.within else []

    def _least_time(self, key: str, times: list[float]) -> float:
        """A default gives way to a short `rollout.within`. A length that the owner wrote does not."""
        least: float = getattr(self.rollout, key)
        return least if key in self.rollout.model_fields_set else min([least, *map(int, times)])

    def policy(self) -> Policy:
        times = self._stage_times()
        return Policy(
            cooldown=self.publish.cooldown,
            auto=list(self.publish.auto),
            unsure=self.publish.unsure,
            expire=self.publish.expire,
            stages=self.stages,
            stage_time=self._least_time("stage_time", times[:-1]),
            control=self.rollout.control,
            watch=self._least_time("watch", times[-1:]),
            hands_over=self.publish.target == "git",
            time_budget=self.budget.time,
            cycles_in_stages=True,
        )

    def kind_of(self, path: str) -> Kind | None:
        """The kind that `may_change` gives a file. Of several globs, the most literal one wins."""
        globs = [glob for glob in self.may_change if glob == path or glob_pattern(glob).fullmatch(path)]
        return self.may_change[max(globs, key=lambda glob: len(glob.strip("*")))] if globs else None

    @property
    def constants(self) -> dict[str, tuple[str, str]]:
        """The prompts that live in code: the file and the name of each, by its key in `may_change`."""
        return {key: named for key, kind in self.may_change.items() if kind == "prompt" and (named := split_key(key))}

    def constants_in(self, path: str) -> list[str]:
        return [key for key, (file, _) in self.constants.items() if file == path]

    def without_cases(self, files: Files) -> Files:
        """What an agent, a scorer or a proposer may see of a version."""
        return {path: file for path, file in files.items() if path != self.cases}


@lru_cache(maxsize=1024)
def glob_pattern(glob: str) -> re.Pattern[str]:
    """`*` and `?` stay within one folder, `**` crosses folders, and a folder's name covers all in it."""
    if "*" not in glob and "?" not in glob:
        return re.compile(re.escape(glob) + "(?:/.*)?")
    first, *rest = re.split(r"(\*\*/|\*\*)", glob)
    pattern = _within_folders(first)
    for place in range(0, len(rest), 2):
        pattern += ("(?:.*/)?" if rest[place] == "**/" else ".*") + _within_folders(rest[place + 1])
    return re.compile(pattern)


def _within_folders(glob: str) -> str:
    """Text between two stars is taken where it first fits and never tried again, or many stars would take for ever."""
    first, *starred = (re.escape(text).replace(r"\?", "[^/]") for text in glob.split("*"))
    return (
        first + "".join(f"(?>[^/]*?{text})" for text in starred[:-1]) + "".join(f"[^/]*{text}" for text in starred[-1:])
    )


@lru_cache(maxsize=16)
def parse_manifest(content: bytes) -> Manifest:
    if len(content) > MAX_MANIFEST_BYTES:
        raise TooLargeError(f"{MANIFEST} may hold {MAX_MANIFEST_BYTES >> 10} KiB. Use wildcards in `may_change`.")
    try:
        return Manifest.model_validate(load_toml(unpasted(decode(content, MANIFEST))))
    except ValidationError as error:
        raise InputError("\n".join(f"{MANIFEST}: {line}" for line in problems(Manifest, error))) from None
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{MANIFEST} is not valid TOML: {error}. Text and file names go in straight double quotes."
        ) from None


def manifest_of(files: Files) -> Manifest:
    """The manifest of a folder, checked against the files that it names."""
    if MANIFEST not in files:
        raise InputError(f"The folder has no {MANIFEST}. `strop init` writes one.")
    manifest = parse_manifest(files[MANIFEST].content)
    for key, path in (("entry", manifest.entry_file), ("cases", manifest.cases), ("scorer", manifest.scorer_file)):
        if path:
            _check_present(manifest, key, path, files)
    return manifest


def checked_manifest(files: Files) -> Manifest:
    """The same for a folder that an owner hands in, whose prompt constants must be there too.

    A stored version is not held to that: in 0.1.0 such a key was a glob that matched nothing.
    """
    manifest = manifest_of(files)
    deploying = {normpath(word) for word in (*(manifest.publish.command or ()), *(manifest._fetches or ()))}
    for key, kind in manifest.may_change.items():
        if key in files or not (named := split_key(key)):
            continue
        path, name = named
        _check_present(manifest, "may_change", path, files)
        start = f"{MANIFEST}: `may_change` names {key}, but"
        if kind != "prompt":
            raise InputError(f'{start} a constant can only be a "prompt", not "{kind}".')
        if path in deploying or path == manifest.scorer_file != manifest.entry_file:
            raise InputError(f"{start} {path} scores or deploys versions, so no patch may change it. Move the prompt.")
        try:
            Module(files[path].content, path).constant(name)
        except InputError as error:
            raise InputError(f"{start} {error}") from None
    return manifest


def _check_present(manifest: Manifest, key: str, path: str, files: Files) -> None:
    if path not in files:
        raise InputError(
            f"{MANIFEST}: `{key}` names {path}, which is not in the folder, or is ignored by .gitignore. "
            + ("With `root`, every path starts there. " if manifest.root != "." else "")
            + ("It must match `include`. " if manifest.include is not None else "")
            + nearest(path, sorted(files)[:30])
        )
