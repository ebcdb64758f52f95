"""Who may ask what: every route and page, with no token, with each role, and from another workspace."""

import re
import socket
import uuid
from types import SimpleNamespace
from urllib.parse import urlsplit

import httpx2
import pytest
from fastapi.routing import iter_route_contexts

import strop
from strop.client.api import Api
from strop.errors import NotFoundError
from strop.server import roles
from strop.server.app import create
from tests.helpers.agents import Agent, add_problem, complaints, router, topics

MARKER = "zebracorn"
ROLES = ("report", "propose", "read", "approve", "admin")
OPEN = {"GET /healthz", "GET /readyz", "GET /openapi.json", "GET /login", "POST /login"}
AGENT = "/v1/agents/{agent}"


def declared():
    """Every route and page, with one entry for each action of a route that takes several."""
    found = []
    for route in iter_route_contexts(create(None).routes):
        actions = route.endpoint.__annotations__["action"].__args__ if "{action}" in route.path else [""]
        for method in (route.methods or set()) - {"HEAD"}:
            found += [f"{method} {route.path.replace('{action}', action)}" for action in actions]
    return found


ROUTES = declared()
CLOSED = [route for route in ROUTES if route not in OPEN]


@pytest.fixture(scope="module")
def http(stack):
    with httpx2.Client(base_url=stack.url, trust_env=False, timeout=120) as client:
        yield client


def walk(http, token, values, *, query=None, routes=CLOSED, headers=None, **body):
    headers = {"Authorization": f"Bearer {token}" if token else "", "Strop-User": "mallory", **(headers or {})}
    replies = {}
    for route in routes:
        method, path = route.split()
        path = re.sub(r"{(\w+)}", lambda field: str(values.get(field[1], 1)), path)
        sent = {name: value for name, value in headers.items() if value}
        replies[route] = http.request(
            method, path, params=(query or {}).get(route.rpartition("/")[2]), headers=sent, **body
        )
    return replies


@pytest.fixture(scope="module")
def teams(stack):
    """Two workspaces with an agent of one name and one first folder. The marker is all over `theirs`."""
    ours, theirs = (f"{side}-{uuid.uuid4().hex[:8]}" for side in ("ours", "theirs"))
    folder = router(publish={"auto": []})
    with Api(stack.url, stack.token, ours) as one, Api(stack.url, stack.token, theirs) as other:
        own = Api(stack.url, one.issue_token(name="olive", role="admin")["token"])
        their_token = other.issue_token(name=MARKER, role="admin")
        their = Api(stack.url, their_token["token"])
    with own, their:
        agent, twin = Agent.register(own, folder, ours), Agent.register(their, folder, theirs)
        twin.send_runs([{"id": "run-1", "input": f"{MARKER} 1", "output": MARKER, "version": 1}])
        twin.send([{"id": "item-1", "run": "run-1", "score": 0, "comment": MARKER}, *complaints(MARKER)])
        assert twin.improve()["state"] == "waiting"
        twin.ask("approve")
        twin.wait_for(live_version=2)
        twin.ask("promote", all=True)
        twin.ask("pause")
        twin.ask("resume")
        assert twin.improve(topics(MARKER, f"{MARKER}s"))["state"] == "waiting"
        twin.ask("reject", reason=MARKER)
        twin.rest()
        values = {
            "agent": agent.name,
            "name": their.cases(twin.name, search=MARKER)["items"][0]["id"],
            "run_id": their.histories(twin.name, cycle=1)["histories"][0]["id"],
            "token_id": their_token["id"],
            "version": 2,
            "talk": "0" * 12,
        }
        query = {"run": {"id": "run-1"}, "feedback-item": {"id": "item-1"}, "why": {"place": "topics.txt"}}
        yield SimpleNamespace(agent=agent, twin=twin, values=values, query=query, their_token=their_token["token"])


def token_of(teams, role, agent=None):
    agent = agent or (teams.agent.name if role == "propose" else None)
    return teams.agent.api.issue_token(agent, name=f"{role}-holder", role=role)["token"]


def test_every_route_has_a_decision_and_the_document_has_no_other(http):
    assert set(ROUTES) == roles.DECIDED
    assert roles.OPEN == OPEN
    for path, methods in http.get("/openapi.json").json()["paths"].items():
        assert all(f"{method.upper()} {path.replace('{action}', 'pause')}" in ROUTES for method in methods)
    assert "operator's token" in roles.refusal("admin", "GET /v1/something-new")


@pytest.mark.parametrize("token", ["", "wrong"], ids=["none", "wrong"])
def test_every_route_and_page_needs_a_token_before_its_body_is_judged(http, token):
    replies = walk(http, token, {}, content="{", headers={"Content-Type": "application/json"})
    assert {route: reply.status_code for route, reply in replies.items()} == dict.fromkeys(CLOSED, 401)
    assert "STROP_TOKEN" in replies["GET /v1/agents"].json()["error"]
    assert {http.get(path).status_code for path in ("/healthz", "/openapi.json", "/login", "/static/strop.js")} == {200}


def test_a_stranger_is_refused_before_sending_a_body(stack):
    with socket.create_connection(("127.0.0.1", urlsplit(stack.url).port), timeout=30) as connection:
        connection.sendall(b"POST /v1/agents HTTP/1.1\r\nHost: localhost\r\nContent-Length: 1000000\r\n\r\n")
        assert connection.recv(100).startswith(b"HTTP/1.1 401")


def expected(route):
    """The roles that may call a route, said another way than the server says it."""
    method, path = route.split()
    path = path.removeprefix(AGENT)
    if path.startswith(("/watches", "/v1/workspaces", "/v1/backup", "/v1/restore")):
        return set()
    if path.startswith(("/v1/tokens", "/v1/health", "/v1/checks")) or route in ("POST /v1/agents", "PUT /v1/workspace"):
        return {"admin"}
    if method != "GET" and any(word in path for word in ("retention", "forget", "archive")):
        return {"admin"}
    if path in ("/routing", "/versions/{version}/download"):
        return set(ROLES)
    if method == "POST" and path in ("/runs", "/feedback", "/outcomes", "/v1/traces", "/v1/logs"):
        return {"report", "propose", "approve", "admin"}
    if route == f"POST {AGENT}/cycles":
        return {"propose", "approve", "admin"}
    if method == "GET" and path in ("", "/cycles/{number}"):
        return {"propose", "read", "approve", "admin"}
    if (method == "GET" and not path.endswith("/edit")) or path in ("/v1/sign-ins", "/logout"):
        return {"read", "approve", "admin"}
    return {"approve", "admin"}


def test_each_role_opens_its_routes_and_no_others(http, teams):
    values = {"workspace": teams.agent.workspace, "agent": "nobody"}  # so that what is let in changes nothing
    opened = {route: set() for route in CLOSED}
    for role in ROLES:
        named = values | {"agent": teams.agent.name} if role == "propose" else values
        for route, reply in walk(http, token_of(teams, role), named, json={"files": {"wrong": None}}).items():
            assert reply.status_code not in (401, 500), (role, route)
            opened[route] |= {role} if reply.status_code != 403 else set()
    assert opened == {route: expected(route) for route in CLOSED}


@pytest.mark.parametrize("role", ["report", "propose"])
def test_a_token_for_one_agent_opens_no_other(http, teams, role):
    routes = [route for route in CLOSED if "{agent}" in route]
    values = {"workspace": teams.agent.workspace, "agent": "another"}
    replies = walk(http, token_of(teams, role, teams.agent.name), values, routes=routes)
    assert {reply.status_code for reply in replies.values()} == {403}


def test_a_token_opens_no_other_workspace(http, teams):
    theirs = teams.twin.workspace
    replies = walk(
        http, token_of(teams, "admin"), teams.values | {"workspace": theirs}, headers={"Strop-Workspace": theirs}
    )
    del replies["GET /"], replies["POST /logout"]
    assert {reply.status_code for reply in replies.values()} == {403}
    pages = [route for route in CLOSED if "{workspace}" in route]
    replies = walk(http, token_of(teams, "admin"), teams.values | {"workspace": theirs}, routes=pages)
    assert {reply.status_code for reply in replies.values()} == {403}


def test_nothing_of_one_workspace_shows_in_or_is_changed_from_another(http, teams):
    agent, twin, token = teams.agent, teams.twin, token_of(teams, "admin")
    reads = [route for route in CLOSED if route.startswith("GET")]
    # The same requests find the marker where it belongs, and fill every cache with it.
    found = walk(http, teams.their_token, teams.values | {"workspace": twin.workspace}, query=teams.query, routes=reads)
    assert sum(MARKER in reply.text for reply in found.values()) > 30
    before = twin.api.log(None), twin.api.tokens(), twin.status()["feedback_total"]

    values = teams.values | {"workspace": agent.workspace}
    for routes, headers in ((reads, {"Strop-Workspace": agent.workspace}), (CLOSED, {})):
        replies = walk(http, token, values, query=teams.query, routes=routes, headers=headers, json={})
        assert not [route for route, reply in replies.items() if MARKER in reply.text or twin.workspace in reply.text]
        assert not [route for route, reply in replies.items() if reply.status_code >= 500]
    for route in ("GET /histories/{run_id}", "GET /cases/{name}", "GET /run", "GET /versions/{version}/download"):
        route = route.replace(" ", f" {AGENT}")
        assert (found[route].status_code, replies[route].status_code) == (200, 404)
    with pytest.raises(NotFoundError):
        agent.api.rerun("run-1")
    assert (twin.api.log(None), twin.api.tokens(), twin.status()["feedback_total"]) == before


def test_pages_offer_a_reader_nothing_that_would_be_refused(http, teams, stack):
    twin, pages = teams.twin, [route for route in roles.ROUTES["read"] if route.startswith("GET /w/")]
    values, offered = teams.values | {"workspace": twin.workspace, "number": 2}, {}
    add_problem(stack, twin, 2, MARKER)
    twin.start_cycle(topics(MARKER, "loan"))
    twin.wait_for(phase="awaiting_approval")
    for role in ("read", "approve"):
        token = twin.api.issue_token(name=role, role=role)["token"]
        replies = walk(http, token, values, query=teams.query, routes=pages, follow_redirects=True)
        assert {reply.status_code for reply in replies.values()} == {200}
        text = "".join(reply.text for reply in replies.values())
        offered[role] = set(
            re.findall(r'method="post" action="[^"?]*?(\w+)["?]', text) + re.findall("review/edit", text)
        )
    assert offered["read"] == {"logout"}
    assert offered["approve"] >= {"pause", "rollback", "approve", "reject", "review/edit", "rate", "fix", "ignore"}
    twin.ask("reject")


def test_the_sdk_needs_only_a_token_and_keeps_workspaces_apart_on_disk(teams, stack, tmp_path):
    for side, version in ((teams.twin, 2), (teams.agent, 1)):
        token = side.api.issue_token(side.name, name="helpdesk", role="report")["token"]
        agent = strop.Agent(side.name, url=stack.url, token=token, directory=tmp_path, wait=60)
        with agent.run("billing 1", id="from-the-sdk") as run:
            run.output = "billing"
            assert (run.version, side.workspace in run.path.parts) == (version, True)
        agent.close()
        assert side.api.run(side.name, "from-the-sdk")["version"] == version


def test_traces_from_a_token_for_one_agent_reach_no_other(http, register, api):
    own, other = register(), register()
    token = api.issue_token(own.name, name="an exporter", role="report")["token"]

    def span(agent):
        attributes = {"strop.agent": agent.name, "gen_ai.operation.name": "invoke_agent"}
        listed = [{"key": key, "value": {"stringValue": value}} for key, value in attributes.items()]
        return {"traceId": uuid.uuid4().hex, "spanId": "ab" * 8, "name": "invoke_agent", "attributes": listed}

    body = {"resourceSpans": [{"scopeSpans": [{"spans": [span(own), span(other)]}]}]}
    reply = http.post("/v1/traces", json=body, headers={"Authorization": f"Bearer {token}"})
    assert reply.json()["partialSuccess"]["rejectedSpans"] == "1"
    assert [len(api.runs(agent.name)["items"]) for agent in (own, other)] == [1, 0]


def test_the_audit_log_names_the_tokens_holder_whatever_it_claims(http, teams, stack, tmp_path):
    api, name = teams.twin.api, teams.twin.name
    api.cap_workspace(None)
    api.import_rows(name, complaints("loan", 1), "cases")
    list(api.export_rows(name, "cases"))
    api.change_case(name, teams.values["name"], retired=True)
    api.revoke_token(api.issue_token(name="a visitor", role="read")["id"])
    api.rerun("run-1")
    api.ask(name, "rollback")
    with httpx2.Client(base_url=stack.url, trust_env=False, headers={"Sec-Fetch-Site": "same-origin"}) as browser:
        assert browser.get(api.sign_in_link()).status_code == 303
        page = browser.get(f"/w/{teams.twin.workspace}/-/log").text
        browser.post("/logout")
    with Api(stack.url, stack.token, teams.twin.workspace) as operator:
        operator.watch(name, str(tmp_path))
        operator.stop_watches(name)

    entries = stack.json("--workspace", teams.twin.workspace, "log")
    own = {(entry["agent"], entry["event"]) for entry in entries if entry["by"] == MARKER}
    of_agent = "published cycle_queued cycle_approved cycle_ended stable paused resumed reverted case imported exported"
    assert own >= {(name, event) for event in (*of_agent.split(), "rerun")}
    assert own >= {
        (None, event) for event in ["capped", "token_issued", "token_revoked", "link_made", "signed_in", "signed_out"]
    }
    assert [entry["event"] for entry in entries if entry["event"].startswith("watch_")] == [
        "watch_started",
        "watch_stopped",
    ]
    assert f"{MARKER} revoked the token" in page and f"/{name}/versions/2" in page
    assert api.log(None, after=entries[0]["seq"], limit=2) == entries[1:3]


def test_a_cookie_has_its_tokens_rights_and_ends_with_it(teams, stack):
    agent = teams.agent
    base, issued = f"/w/{agent.workspace}/{agent.name}", agent.api.issue_token(name="a visitor", role="read")
    with httpx2.Client(base_url=stack.url, trust_env=False, headers={"Sec-Fetch-Site": "same-origin"}) as browser:
        assert browser.post("/login", data={"token": token_of(teams, "report")}).status_code == 403
        assert browser.post("/login", data={"token": issued["token"]}).status_code == 303
        assert browser.get("/").headers["location"] == f"/w/{agent.workspace}"
        assert browser.get(base).status_code == 200
        assert browser.post(f"{base}/pause").status_code == 403
        assert browser.get(f"/w/{teams.twin.workspace}/{agent.name}").status_code == 403
        assert browser.get("/metrics").status_code == 401
        with Api(stack.url, issued["token"]) as visitor:
            link = visitor.sign_in_link()
        agent.api.revoke_token(issued["id"])
        assert browser.get(base).status_code == 401
        assert "set-cookie" not in browser.get(link).headers
