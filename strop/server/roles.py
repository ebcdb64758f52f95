"""Which role may call which route, and what a proposer is shown. What is not listed is the operator's alone."""

from strop.core import messages as m
from strop.core.lifecycle import Status
from strop.core.values import Json
from strop.store.tokens import Role

_AGENT = "/v1/agents/{agent}"
_PAGE = "/w/{workspace}/{agent}"


def _under(prefix: str, *routes: str) -> frozenset[str]:
    """From "GET /log" and the prefix, "GET <prefix>/log". A route that takes an `{action}` is listed once for each."""
    return frozenset(f"{method} {prefix}{path}" for method, _, path in (route.partition(" ") for route in routes))


OPEN = _under("", "GET /healthz", "GET /readyz", "GET /openapi.json", "GET /login", "POST /login")

_FETCH = _under(_AGENT, "GET /routing", "GET /versions/{version}/download")
_SEND = _under(_AGENT, "POST /runs", "POST /feedback", "POST /outcomes") | {"POST /v1/traces", "POST /v1/logs"}
_FOLLOW = _under(_AGENT, "GET", "GET /cycles/{number}")
_PROPOSE = _under(_AGENT, "POST /cycles")
_READ = frozenset().union(
    _under("", "GET /v1/retention", "GET /v1/archived-agents"),
    _under("", "GET /v1/agents", "GET /v1/workspace", "GET /v1/log", "GET /metrics", "POST /v1/sign-ins"),
    _under(_AGENT, "GET /versions", "GET /files", "GET /diff", "GET /report", "GET /why", "GET /log", "GET /lessons"),
    _under(_AGENT, "GET /cycles", "GET /cycles/{number}/cases", "GET /introspection", "GET /quality", "GET /spending"),
    _under(_AGENT, "GET /runs", "GET /run", "GET /feedback", "GET /feedback-item", "GET /cases", "GET /cases/{name}"),
    _under(_AGENT, "GET /exports", "GET /histories", "GET /histories/{run_id}", "GET /spot-checks"),
    _under(_AGENT, "GET /problems", "GET /problems/{number}"),
    _under("", "GET /", "POST /logout", "GET /w/{workspace}", "GET /w/{workspace}/-/log"),
    _under(_PAGE, "GET", "GET /review", "GET /cycles", "GET /cycles/{number}", "GET /cycles/{number}/cases"),
    _under(_PAGE, "GET /versions", "GET /versions/{number}", "GET /skills", "GET /lessons", "GET /introspection"),
    _under(_PAGE, "GET /runs", "GET /run", "GET /feedback", "GET /feedback-item", "GET /cases", "GET /cases/{name}"),
    _under(_PAGE, "GET /tell", "GET /log", "GET /review/spot-checks", "GET /introspection/runs", "GET /rate"),
    _under(_PAGE, "GET /problems", "GET /problems/{number}"),
)
_APPROVE = frozenset().union(
    _under("", "POST /v1/reruns"),
    _under(_AGENT, "POST /approve", "POST /reject", "POST /promote", "POST /rollback", "POST /pause", "POST /resume"),
    _under(_AGENT, "POST /tell", "POST /tell/{talk}/apply", "POST /introspection"),
    _under(f"{_AGENT}/problems/{{number}}", "PUT /ignored", "DELETE /ignored", "POST /merge", "POST /next"),
    _under(f"{_PAGE}/problems/{{number}}", "POST /ignore", "POST /unignore", "POST /merge", "POST /next"),
    _under(_AGENT, "POST /imports", "POST /cases", "PATCH /cases/{name}", "POST /spot-checks/{name}"),
    _under(_PAGE, "POST /review/approve", "POST /review/reject", "GET /review/edit", "POST /review/edit"),
    _under(_PAGE, "POST /improve", "POST /promote", "POST /rollback", "POST /dismiss", "POST /review/spot-checks"),
    _under(_PAGE, "POST /pause", "POST /resume", "POST /tell", "POST /tell/{talk}/apply", "POST /introspection"),
    _under(_PAGE, "POST /run/rate", "POST /run/case", "POST /cases/{name}/fix", "POST /cases/{name}/retire"),
    _under(_PAGE, "POST /rate", "POST /rate/undo"),
)
_ADMIN = frozenset().union(
    # A check installs what any folder asks for, with the trial worker's network, just as registering does.
    _under("", "POST /v1/checks", "GET /v1/checks", "POST /v1/agents", "PUT /v1/workspace", "GET /v1/health"),
    _under("/v1/tokens", "POST", "GET", "DELETE /{token_id}"),
    _under("", "PATCH /v1/retention", "POST /v1/forget"),
    _under(_AGENT, "PUT /archive", "DELETE /archive"),
)
# These reach past one workspace: to the server's own files, or to the other workspaces.
_OPERATOR = frozenset().union(
    _under("", "GET /v1/workspaces"),
    _under(_AGENT, "POST /watches", "GET /watches", "DELETE /watches"),
)

ROUTES: dict[Role, frozenset[str]] = {
    "report": _FETCH | _SEND,
    "propose": _FETCH | _SEND | _FOLLOW | _PROPOSE,
    "read": _FETCH | _FOLLOW | _READ,
    "approve": _FETCH | _SEND | _FOLLOW | _PROPOSE | _READ | _APPROVE,
    "admin": _FETCH | _SEND | _FOLLOW | _PROPOSE | _READ | _APPROVE | _ADMIN,
}
DECIDED = OPEN | ROUTES["admin"] | _OPERATOR

_MAY: dict[Role, str] = {
    "report": "only fetch versions, and send runs and feedback",
    "propose": "only read its agent's status and source, send runs and feedback, and propose",
    "read": "only read",
    "approve": "read and steer agents",
    "admin": "manage its own workspace",
}

WITHHELD = "the owner can see why"


def refusal(role: Role, route: str) -> str | None:
    """`route` is a method and a path as it is declared, such as "GET /v1/agents/{agent}"."""
    if route in ROUTES[role]:
        return None
    enough = " or ".join(f"`{other}`" for other, routes in ROUTES.items() if route in routes)
    needed = f"the role {enough}" if enough else "the operator's token"
    return f"This token has the role `{role}`, and may {_MAY[role]}. That needs {needed}."


def status_for_proposer(status: Status) -> Status:
    """A proposer learns the verdict and nothing else of held-out cases, which any of these texts may tell of."""
    proposal = status.proposal and status.proposal.model_copy(
        update={"reason": WITHHELD, "needs_approval": status.proposal.needs_approval and WITHHELD}
    )
    return status.model_copy(
        update={
            "detail": status.phase.replace("_", " "),
            "facts": [],
            "proposal": proposal,
            "last_outcome": None,
            "rubric_proposal": None,
            "rejected_signals": m.Rejected(count=status.rejected_signals.count),
            "set_aside": m.SetAside(count=status.set_aside.count),
            "trouble": status.trouble and WITHHELD,
        }
    )


def cycle_for_proposer(cycle: dict[str, Json]) -> dict[str, Json]:
    """The reason is told only of a cycle that ended before the gate, as when a guard refuses the patch."""
    shown = {name: cycle[name] for name in ("workspace", "agent", "cycle", "state", "version", "verdict")}
    before_the_gate = cycle["state"] == "dropped" and not cycle["verdict"]
    return shown | {"step": "", "reason": cycle["reason"] if before_the_gate else WITHHELD}
