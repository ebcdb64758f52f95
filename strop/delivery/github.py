"""Opening a pull request through GitHub's REST API, and making text safe to show there."""

import re
import time

import httpx2

from strop.core.agent.tables import Git
from strop.core.safety.addresses import is_loopback
from strop.core.values import Json, clip
from strop.delivery.base import BusyError
from strop.errors import StropError

LONGEST_TITLE = 256
LONGEST_BODY = 65_536
TIME_LIMIT = 30
LONGEST_PAUSE = 3_600

_CUT = "\n[cut short: `strop report` has the rest]"
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
# Mentions, references that close issues, "[skip ci]" and its kin, trailers, and ends of a code block.
_LIVE = re.compile(
    r"@(?=\w)|#(?=\d)|\bGH-(?=\d)|/(?=(?:issues|pull)/\d)"
    r"|\[(?=[\w ]*(?:skip|no ci))|\bskip(?=-checks)|-(?=by:)|`(?=``)",
    re.IGNORECASE,
)


def defused(text: str) -> str:
    """A host acts on words in a commit's message too. A zero-width space breaks each, and leaves it readable."""
    return _LIVE.sub("\\g<0>\u200b", _CONTROL.sub("\ufffd", text))


def body(lead: str, report: str) -> str:
    """The report quotes users, so it stands in a code block, where nothing is markup."""
    encoded, room = defused(report).encode(), LONGEST_BODY - len(lead.encode()) - 100
    shown = encoded[:room].decode(errors="ignore") + (_CUT if len(encoded) > room else "")
    return f"{lead}\n\n```text\n{shown}\n```\n"


async def open_pull_request(settings: Git, token: str, branch: str, title: str, text: str) -> str:
    """Return its address. One that the branch has had before, open or not, is not made again."""
    assert settings.github
    path, owner = f"/repos/{settings.github}/pulls", settings.github.partition("/")[0]
    headers = {
        "Authorization": f"Bearer {token}",
        "Accept": "application/vnd.github+json",
        "X-GitHub-Api-Version": "2022-11-28",
        "User-Agent": "strop",
    }
    url = settings.api_url
    try:
        async with httpx2.AsyncClient(
            base_url=url,
            headers=headers,
            timeout=TIME_LIMIT,
            verify=url.startswith("https"),  # certificates are slow to load
            trust_env=not is_loopback(url),
        ) as http:
            if known := _read(await http.get(path, params={"head": f"{owner}:{branch}", "state": "all"}), token):
                return str(known[0]["html_url"])
            wanted = {"title": clip(title, LONGEST_TITLE), "head": branch, "base": settings.branch, "body": text}
            return str(_read(await http.post(path, json=wanted), token)["html_url"])
    except httpx2.HTTPError as error:
        raise StropError(f"GitHub does not answer at {url}: {type(error).__name__}.") from None
    except (ValueError, LookupError, TypeError, AttributeError):
        raise StropError(f"What answers at {url} is not GitHub's API. Check `git.api_url`.") from None


def _read(response: httpx2.Response, token: str) -> Json:
    if response.is_success:
        return response.json()
    status, headers = response.status_code, response.headers
    spent = headers.get("x-ratelimit-remaining") == "0"
    if status == 429 or (status == 403 and (spent or "retry-after" in headers)):
        until_reset = float(headers.get("x-ratelimit-reset", 0)) - time.time() if spent else 60
        seconds = min(max(1, float(headers.get("retry-after", until_reset))), LONGEST_PAUSE)
        raise BusyError(f"GitHub's rate limit is reached. Strop tries again in {seconds:.0f} s.", seconds)
    said = clip(" ".join(response.text.replace(token, "[token]").split()), 300)
    fix = " Check `git.github`, and that the token may write pull requests." if status in (401, 403, 404) else ""
    raise StropError(f"GitHub answered {status}: {said}{fix}")
