"""The tables of `strop.toml` and their kinds of value, each with the error that names its fix."""

import difflib
import re
from posixpath import normpath
from typing import Annotated, Literal, NamedTuple, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, field_validator, model_validator

from strop.core import values
from strop.core.agent.snapshot import stays_inside
from strop.core.safety import addresses
from strop.core.search import STRATEGIES
from strop.core.validation import nearest
from strop.core.warning_signs import LEAST_INPUTS

NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}")
NAME_RULE = "takes up to 64 letters, digits, dots, hyphens and underscores, and starts with a letter or digit."
MOST_DOUBLE_STARS = 3
SECRET_REFERENCE = re.compile(r"\$\{([A-Za-z_]\w*)\}", re.ASCII)
SSH_ADDRESS = re.compile(
    r"(?:ssh://(?:\w[\w.-]*@)?(?P<host>\w[\w.-]*(?::\d+)?)/|\w[\w.-]*@(?P<short>\w[\w.-]*):)[\w/~][\w./~-]*", re.ASCII
)

Kind = Literal["examples", "parameters", "prompt", "skill", "rules", "knowledge", "tools", "code", "graph"]


def _name(text: str) -> str:
    if not NAME.fullmatch(text):
        raise ValueError(f"cannot be {text!r}. A name {NAME_RULE}")
    return text


def _path(text: str) -> str:
    path = normpath(text.replace("\\", "/"))
    if not stays_inside(path):
        raise ValueError(f"cannot be {text!r}. Give a path inside the agent's folder, relative to it.")
    if path.count("**") > MOST_DOUBLE_STARS:
        raise ValueError(f"cannot be {text!r}. A glob may hold `**` {MOST_DOUBLE_STARS} times.")
    return path


def _above(text: str) -> str:
    path = normpath(text.replace("\\", "/"))
    if path != "." and set(path.split("/")) != {".."}:
        raise ValueError(f'cannot be {text!r}. Name a folder above this file, relative to it: "../..".')
    return path


def function_name(text: str) -> str:
    path, _, name = text.rpartition(":")
    if not path.endswith(".py") or not name.isidentifier():
        raise ValueError(f'cannot be {text!r}. Name a Python file and a function in it: "agent.py:answer".')
    return f"{_path(path)}:{name}"


def _argv(value: object) -> object:
    if not value or not isinstance(value, list):
        raise ValueError('should be a list of the program and its arguments: ["python", "main.py"].')
    return value


def _url(text: str) -> str:
    parts = urlsplit(text)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.username or parts.query or parts.fragment:
        raise ValueError('should be an address with no password in it, such as "http://127.0.0.1:8080".')
    return text.rstrip("/")


def _origin(text: str) -> str:
    if not (found := addresses.origin(text)) or "*" in found:
        raise ValueError(
            'should be a host with no path, password or `*`: "127.0.0.1:6333" or "https://staging.example.com".'
        )
    return found


def _variable(text: str) -> str:
    if not (text.isascii() and text.isidentifier()):
        raise ValueError('names a variable, such as "ANTHROPIC_API_KEY". The key itself never goes in this file.')
    return text


def _secret_variable(text: str) -> str:
    if text.startswith("whsec_") or not (text.isascii() and text.isidentifier()):
        raise ValueError(
            'names a variable, such as "SLACK_WEBHOOK". What it holds is secret, and never goes in this file.'
        )
    return text


def _target_folder(text: str) -> str:
    path = normpath(text)
    if not (text.isprintable() and text.startswith(("/", "~/")) and path.startswith(("/", "~/")) and path.strip("/")):
        raise ValueError(f'cannot be {text!r}. Give a whole path where the worker runs, such as "/srv/router".')
    return path


def _pattern(text: str) -> str:
    try:
        matches_anything = re.search(text, "")
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"cannot be {text!r}, which is not a regular expression: {error}.") from None
    if matches_anything:
        raise ValueError(f"cannot be {text!r}, which matches an empty text. Give the words to look for.")
    return text


def _stand_in(value: object) -> object:
    """A graph stands in for a step through the SDK's runner, so from here on it is a command like any other."""
    return ["python", "-m", "strop.graph", _path(value)] if isinstance(value, str) else _argv(value)


Name = Annotated[str, AfterValidator(_name)]
Url = Annotated[str, AfterValidator(_url)]
Variable = Annotated[str, AfterValidator(_variable)]
SecretVariable = Annotated[str, AfterValidator(_secret_variable)]
StandIn = Annotated[list[str], BeforeValidator(_stand_in)]
Path = Annotated[str, AfterValidator(_path)]
TargetFolder = Annotated[str, AfterValidator(_target_folder)]
Pattern = Annotated[str, AfterValidator(_pattern)]
Above = Annotated[str, AfterValidator(_above)]
Function = Annotated[str, AfterValidator(function_name)]
Command = Annotated[list[str], BeforeValidator(_argv)]
Duration = Annotated[float, BeforeValidator(values.seconds)]
Count = Annotated[int, Field(ge=1, le=10**9)]


class Table(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)


class Trigger(Table):
    failures: Count = 5
    per_key: Count | None = None
    within: Annotated[Duration, Field(gt=0)] | None = None
    authors: list[str] | None = None
    per_author: Count | None = None
    critical: bool = True
    floors: dict[Name, float] = Field(default={})
    crashes: bool = False
    abstentions: bool = False
    drift: bool = False
    window: Annotated[int, Field(ge=1, le=2_000)] = 100
    every: Annotated[Duration, Field(ge=1)] | None = None

    @model_validator(mode="after")
    def _can_fire(self) -> Self:
        if (self.crashes or self.abstentions or self.drift) and self.window < LEAST_INPUTS:
            raise ValueError(f"needs a `window` of {LEAST_INPUTS} runs or more to tell a rise or drift from chance.")
        if not 0 < self.floors.get("score", 1) <= 1:
            raise ValueError("needs a floor for `score` above 0 and up to 1, since scores are 0 to 1.")
        return self

    @property
    def author_cap(self) -> int | None:
        """Of several listed authors, by default none starts a cycle alone."""
        several = len(set(self.authors or ())) > 1
        return self.per_author or (max(self.failures - 1, 1) if several else None)


class Outcomes(Table):
    after: Duration
    command: Command | None = None
    variables: list[SecretVariable] = Field(default=[])
    timeout: Annotated[Duration, Field(gt=0)] = 600
    expire: Annotated[Duration, Field(gt=0)] = 7 * 86_400


class Propose(Table):
    command: Command | None = None
    analysis: StandIn | None = None
    judge: StandIn | None = None
    mechanic: StandIn | None = None
    confidence: Annotated[float, Field(ge=0, le=1)] = 0.5
    timeout: Annotated[Duration, Field(gt=0)] = 600


class Publish(Table):
    cooldown: Duration = 86_400
    auto: list[Kind] = Field(default=["examples", "parameters", "prompt", "skill", "rules", "graph"])
    unsure: Literal["ask", "clean", "always"] = "ask"
    expire: Annotated[Duration, Field(gt=0)] = 14 * 86_400
    keep_learned: bool = False
    require_judge_record: bool = False
    target: Literal["sdk", "folder", "serve", "git", "command"] = "sdk"
    folder: TargetFolder | None = None
    in_place: bool = False
    command: Command | None = None
    variables: list[SecretVariable] = Field(default=[])
    timeout: Annotated[Duration, Field(gt=0)] = 600

    @model_validator(mode="after")
    def _suits_its_target(self) -> Self:
        for target, value in (("folder", self.folder), ("command", self.command)):
            if self.target == target and not value:
                raise ValueError(f'has target = "{target}", which needs `{target}`. Add it.')
            if value and self.target != target:
                raise ValueError(f'has `{target}`, which only target = "{target}" uses. Set that, or remove it.')
        if self.in_place and self.target != "folder":
            raise ValueError('has `in_place`, which only target = "folder" uses. Set that, or remove it.')
        return self

    @field_validator("auto")
    @classmethod
    def _facts_need_a_person(cls, kinds: list[Kind]) -> list[Kind]:
        if "knowledge" in kinds:
            raise ValueError('cannot hold "knowledge": a new fact always needs approval. Remove it.')
        return kinds


class Git(Table):
    repository: str
    branch: str = "main"
    folder: str = "."
    github: str | None = None
    api_url: Url = "https://api.github.com"
    token_env: Variable | None = None

    @property
    def token_variable(self) -> str | None:
        return self.token_env or ("GITHUB_TOKEN" if self.github else None)

    @field_validator("repository")
    @classmethod
    def _is_an_address(cls, text: str) -> str:
        """Not quoted in the error, since it may hold a password."""
        local = text.startswith(("/", "file:///"))
        web = re.fullmatch(r"https?://[^\s@?#/]+/[^\s@?#]*", text)
        if not text.isprintable() or not (local or web or SSH_ADDRESS.fullmatch(text)):
            raise ValueError(
                'should be "https://host/path", "git@host:path" or an absolute path. '
                "A token goes in the variable that `token_env` names, never in this file."
            )
        return text

    @field_validator("branch")
    @classmethod
    def _is_a_branch(cls, text: str) -> str:
        if not re.fullmatch(r"\w[\w./+-]*", text) or ".." in text:
            raise ValueError(f'cannot be {text!r}. Name the branch that changes are merged into: "main".')
        return text

    @field_validator("folder")
    @classmethod
    def _is_in_the_repository(cls, text: str) -> str:
        if (path := normpath(text)) != "." and not stays_inside(path):
            raise ValueError(f'cannot be {text!r}. Give a path from the top of the repository: "agents/router".')
        return path

    @field_validator("github")
    @classmethod
    def _is_owner_and_name(cls, text: str) -> str:
        if not re.fullmatch(r"\w[\w-]*/(?!\.+$)[\w.-]+", text, re.ASCII):
            raise ValueError('should be the owner and the name of the repository: "acme/agents".')
        return text


class Channel(NamedTuple):
    service: str
    variable: str  # holds its address
    secret: str | None = None  # holds the key that signs

    def __str__(self) -> str:
        name = "The webhook" if self.service == "webhook" else self.service.title()
        return f"{name} ({', '.join(filter(None, (self.variable, self.secret)))})"


class Announce(Table):
    slack: SecretVariable | None = None
    discord: SecretVariable | None = None
    webhook: SecretVariable | None = None
    webhook_secret: SecretVariable | None = None

    @model_validator(mode="after")
    def _signs(self) -> Self:
        if bool(self.webhook) != bool(self.webhook_secret):
            raise ValueError("needs both `webhook` and `webhook_secret`, or neither: every webhook is signed.")
        return self

    @property
    def channels(self) -> list[Channel]:
        named = [("slack", self.slack, None), ("discord", self.discord, None)]
        return [
            Channel(service, variable, secret)
            for service, variable, secret in (*named, ("webhook", self.webhook, self.webhook_secret))
            if variable
        ]


class Rollout(Table):
    stages: list[Annotated[int, Field(ge=1, le=100)]] = Field(default=[10, 25, 50])
    within: Annotated[Duration, Field(gt=0)] | None = None
    stage_runs: Count = 200
    stage_time: Duration = 900
    control: Annotated[int, Field(ge=0, le=50)] = 10
    watch: Duration = 3_600
    watch_runs: Count = 200
    alpha: Annotated[float, Field(gt=0, le=0.5)] = 0.05
    crashes: Annotated[int, Field(ge=0)] = 5
    limits: dict[str, float] = Field(default={})

    @field_validator("stages")
    @classmethod
    def _only_widen(cls, stages: list[int]) -> list[int]:
        if stages != sorted(set(stages)):
            raise ValueError(f"must rise from each stage to the next. Write {sorted(set(stages))}.")
        return stages


class Host(Table):
    """A server that a trial may reach through the gateway."""

    address: Annotated[str, AfterValidator(_origin)]
    headers: dict[str, str] = Field(default={})  # each value names its secret as ${VARIABLE}
    url_env: Variable | None = None

    @property
    def variables(self) -> list[str]:
        return [name for value in self.headers.values() for name in SECRET_REFERENCE.findall(value)]

    @model_validator(mode="before")
    @classmethod
    def _from_an_address(cls, value: object) -> object:
        return {"address": value} if isinstance(value, str) else value

    @field_validator("headers")
    @classmethod
    def _name_secrets(cls, headers: dict[str, str]) -> dict[str, str]:
        """No value is quoted in an error, since it may be the secret itself."""
        for name, value in headers.items():
            if not re.fullmatch(r"[\w-]+", name, re.ASCII) or name.lower() in ("host", "content-length"):
                raise ValueError(f'cannot hold {name!r}. Name the header that carries the secret: "Authorization".')
            if not (SECRET_REFERENCE.search(value) and value.isascii() and value.isprintable()):
                raise ValueError(
                    f'should name a variable for {name}, as in "Bearer ${{STAGING_TOKEN}}". '
                    "The secret itself never goes in this file."
                )
        return headers


class Trial(Table):
    alpha: Annotated[float, Field(gt=0, le=0.5)] = 0.02
    max_cases: Count = 5_000
    unrated: Annotated[int, Field(ge=0, le=20_000)] = 600
    tolerance: Annotated[float, Field(ge=0)] = 1e-9
    concurrency: Annotated[int, Field(ge=1, le=256)] = 4
    timeout: Annotated[Duration, Field(gt=0)] = 30
    start_timeout: Annotated[Duration, Field(gt=0)] = 60
    memory_mb: Annotated[int, Field(ge=32)] = 2_048
    output_kb: Annotated[int, Field(ge=1, le=65_536)] = 1_024
    processes: Count = 128
    hosts: Annotated[list[Host], Field(max_length=32)] = Field(default=[])

    @field_validator("hosts")
    @classmethod
    def _each_once(cls, hosts: list[Host]) -> list[Host]:
        named = [host.address for host in hosts]
        if twice := next((address for address in named if named.count(address) > 1), None):
            raise ValueError(f"has {twice} twice. Remove one.")
        return hosts


class Limits(Table):
    files: Count = 10
    lines: Count = 400
    file_kb: Count = 64
    examples: Count = 10_000


class Budget(Table):
    runs: Count = 20_000
    tokens: Count = 2_000_000
    tokens_per_day: Count = 10_000_000
    dollars: Annotated[float, Field(gt=0)] | None = None
    time: Annotated[Duration, Field(gt=0)] = 6 * 3_600
    outage: Annotated[Duration, Field(gt=0)] = 30 * 60


class Price(Table):
    """US dollars for a million tokens. Cached tokens cost as much as other input, unless they have a price."""

    input: Annotated[float, Field(ge=0)]
    output: Annotated[float, Field(ge=0)]
    cache_read: Annotated[float, Field(ge=0)] | None = None
    cache_write: Annotated[float, Field(ge=0)] | None = None


# By the value of `models.provider`. A module is imported on first use, since an SDK takes a second to load.
PROVIDERS = {
    "anthropic": "strop.llm.providers.anthropic:Anthropic",
    "openai": "strop.llm.providers.openai:OpenAI",
    "bedrock": "strop.llm.providers.clouds:Bedrock",
    "vertex": "strop.llm.providers.clouds:Vertex",
    "foundry": "strop.llm.providers.clouds:Foundry",
}
CLOUDS = ("bedrock", "vertex", "foundry")
EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_OWN_HEADERS = re.compile(r"host|connection|te|upgrade|authorization|(x-)?api-key|(content|transfer|proxy)-.*", re.I)


def _text_or_table(value: object) -> object:
    if not isinstance(value, str | dict):
        raise ValueError("should be text, such as the name of a model.")
    return value


def _check_headers(headers: dict[str, object]) -> None:
    for name, value in headers.items():
        if not re.fullmatch(r"[A-Za-z0-9_-]+", name) or _OWN_HEADERS.fullmatch(name):
            raise ValueError(f"cannot send the header {name!r}. Strop sets the key and the connection's own headers.")
        if not (isinstance(value, str) and value.isascii() and value.isprintable() and value == value.strip()):
            raise ValueError(f"needs one line of ASCII text, with no space at its ends, for the header `{name}`.")


class Models(Table):
    """Each further key is a task of the agent's own, with its model, unless `settings` has it."""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, Annotated[str | dict[str, object], BeforeValidator(_text_or_table)]]

    default: Annotated[str, Field(min_length=1)]
    analysis: str | None = None
    code_editing: str | None = None
    judge: str | None = None
    base_url: Url | None = None
    api_key_env: Variable = "ANTHROPIC_API_KEY"
    openai_base_url: Url | None = None
    openai_api_key_env: Variable = "OPENAI_API_KEY"

    @model_validator(mode="after")
    def _no_near_misses(self) -> Self:
        _check_headers(self.settings.get("headers", {}))
        for task, model in self._own_tasks.items():
            if not isinstance(model, str):
                raise ValueError(f"needs text for `{task}`, such as the name of a model.")
            if task in ("api_key", "key", "token"):
                raise ValueError(f"cannot hold `{task}`. Put the key in a variable, and name that in `api_key_env`.")
            if close := difflib.get_close_matches(task, Models.model_fields, n=1, cutoff=0.8):
                raise ValueError(f"has no key `{task}`. Did you mean `{close[0]}`?")
        return self

    @property
    def settings(self) -> dict[str, values.Json]:
        """Release 0.1.0 read each of these keys as a task. So it is a setting only with a value that is no model."""
        extra = self.model_extra or {}
        provider = str(extra.get("provider"))
        is_setting = {
            "provider": provider in PROVIDERS,
            "effort": extra.get("effort") in EFFORTS,
            "headers": isinstance(extra.get("headers"), dict),
            "region": provider in CLOUDS and isinstance(extra.get("region"), str),
            "project": provider in CLOUDS and isinstance(extra.get("project"), str),
        }
        return {key: value for key, value in extra.items() if is_setting.get(key)}

    @property
    def provider_name(self) -> str:
        return str(self.settings.get("provider", "anthropic"))

    @property
    def _own_tasks(self) -> dict[str, values.Json]:
        settings = self.settings
        return {key: value for key, value in (self.model_extra or {}).items() if key not in settings}

    @property
    def tasks(self) -> dict[str, str]:
        named = {"default": self.default, "analysis": self.analysis, "code_editing": self.code_editing}
        named |= {"judge": self.judge, **self._own_tasks}
        return {task: model for task, model in named.items() if model}

    def model_for(self, task: str) -> str:
        return self.tasks.get(task, self.default)


class Bounds(Table):
    """What one parameter may be: a number from `min` to `max`, or one of `choices`."""

    min: int | float | None = None
    max: int | float | None = None
    step: Annotated[int | float, Field(gt=0)] | None = None
    choices: Annotated[list[str | bool | int | float], Field(min_length=1)] | None = None

    @model_validator(mode="after")
    def _is_a_range_or_a_list(self) -> Self:
        is_range = self.min is not None and self.max is not None and self.min <= self.max and not self.choices
        if not is_range and not (self.choices and self.min is self.max is self.step is None):
            raise ValueError("should be { min = 0, max = 1 }, with `min` the smaller, or { choices = [...] }.")
        return self


class Search(Table):
    strategy: Literal[*STRATEGIES] = "iterative"  # type: ignore[valid-type]
    patches: Annotated[int, Field(ge=1, le=200)] = 20


class Introspect(Table):
    every: Annotated[Duration, Field(ge=1)] | None = None
    runs: Annotated[int, Field(ge=1, le=20_000)] = 1_000


class Scan(Table):
    runs_per_day: Annotated[int, Field(ge=0, le=20_000)] = 50


class Lessons(Table):
    share: bool = False


class Fitness(Table):
    objective: str = "score"
    metrics: dict[str, Literal["up", "down"]] = Field(default={})
    floors: dict[str, float] = Field(default={})
    margin: Annotated[float, Field(gt=0, le=0.5)] = 0.03
    max_cost_growth: Annotated[float, Field(ge=0)] | None = None
    max_time_growth: Annotated[float, Field(ge=0)] | None = None

    @property
    def directions(self) -> dict[str, Literal["up", "down"]]:
        return {"score": "up", "accuracy": "up", "cost": "down", "tokens": "down", "time": "down", **self.metrics}

    @model_validator(mode="after")
    def _names_what_is_measured(self) -> Self:
        if taken := self.metrics.keys() & Fitness.model_construct().directions.keys():
            raise ValueError(f"cannot have a metric named `{min(taken)}`, which Strop measures itself. Rename it.")
        for name in (self.objective, *self.floors):
            if name not in self.directions:
                raise ValueError(f"names `{name}`, which is not in `fitness.metrics`. {nearest(name, self.directions)}")
        return self


class Tools(Table):
    required: list[str] = Field(default=[])


class Knowledge(Table):
    trusted_authors: list[str] = Field(default=[])
