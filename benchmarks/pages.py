"""How long each page and `strop status` take for an agent with a long life: `python -m benchmarks.pages`.

Pages are found by following links. Every request counts towards the worst time, the first one too. Exits 1 on a miss.
"""

import argparse
import asyncio
import os
import re
import statistics
import subprocess
import sys
import time
from collections import defaultdict, deque
from html.parser import HTMLParser
from pathlib import Path
from urllib.parse import parse_qsl, urljoin, urlsplit

import httpx2

from benchmarks import long_life
from benchmarks.long_life import NAME
from benchmarks.service import running

PAGE_LIMIT, STATUS_LIMIT = 0.2, 0.4
OF_ONE_SHAPE = 3
WORKSPACE = "/w/default"
_FREE = {"id", "before", "after", "seen", "cycle", "version", "conversation", "subject", "author", "key", "case", "run"}


class Links(HTMLParser):
    def __init__(self, page: str) -> None:
        super().__init__()
        self.found = []
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        if tag == "a" and (address := dict(attributes).get("href")):
            self.found.append(address)


def shape(address: str) -> str:
    """What pages of one kind have in common."""
    parts = urlsplit(address)
    query = [name if name in _FREE or value.isdigit() else f"{name}={value}" for name, value in parse_qsl(parts.query)]
    path = re.sub(r"/(\d+|[0-9a-f-]{20,})(?=/|$)", "/N", parts.path)
    return path + ("?" + "&".join(sorted(query)) if query else "")


def hard_pages(runs: int, versions: int) -> list[str]:
    """Those that no link leads to soon: searches that match nothing, rare filters, and deep or old pages."""
    lists = ["search=nowhere", "key=nothing", "before=100", f"before={runs // 2}", f"search=nowhere&before={runs // 2}"]
    pages = [f"{name}?{query}" for name in ("runs", "feedback", "cases") for query in lists]
    pages += [f"runs?{query}" for query in ("version=1", "crashed=true", "subject=user-7", "conversation=talk-1")]
    pages += [f"feedback?{query}" for query in ("version=1", "author=nobody", "failure=true&key=nothing")]
    pages += [f"cases?{query}" for query in ("critical=true", "retired=true", "source=suite", "side=held_out")]
    pages += ["run?id=run-00000001", "cycles?before=5", "cycles/1", "versions?before=5", "versions/1"]
    pages += [f"problems/{number}?by={axis}" for number in (1, 100) for axis in ("day", "version", "scan")]
    pages += [f"log?{query}" for query in ("search=nowhere", "kind=people", "kind=verdicts", "before=100")]
    return [f"{WORKSPACE}/{NAME}/{page}" for page in [*pages, f"versions/{versions // 2}"]]


def rating_times(api, http: httpx2.Client, repeats: int) -> dict[str, list[float]]:
    """The queue and the filters of Runs, where they must read the most to find the least. This changes the records."""
    times = {}

    def measure(state: str, *more: str) -> None:
        lists = ["rated=false", "rated=true", "suspected=true", "suspected=false", "suspected=true&search=nowhere"]
        for page in ["rate", *(f"runs?{query}" for query in lists), *more]:
            times[f"{page}, {state}"] = timed(http, f"{WORKSPACE}/{NAME}/{page}", repeats)[0]

    asyncio.run(long_life.run_sql(api.home, long_life.UNSETTLE))
    asyncio.run(long_life.run_sql(api.home, long_life.SUSPECT_NONE))
    measure("all rated and none suspected")
    asyncio.run(long_life.run_sql(api.home, long_life.SUSPECT_MANY))
    measure("all rated and many suspected", "rate?id=run-00000001")
    api.send_runs(NAME, long_life.long_conversation())
    measure("a long conversation unrated", "rate?id=turn-60", "run?id=turn-60")
    return times


def timed(http: httpx2.Client, address: str, repeats: int) -> tuple[list[float], httpx2.Response]:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        response = http.get(address)
        times.append(time.perf_counter() - start)
        if response.status_code != 200 or response.url.path == "/login":
            sys.exit(f"{address} answered {response.status_code} at {response.url.path}.")
    return times, response


def crawl(http: httpx2.Client, repeats: int) -> dict[str, list[float]]:
    times, met, todo = defaultdict(list), defaultdict(set), deque([WORKSPACE])
    while todo:
        address = todo.popleft()
        kind = shape(address)
        if address in met[kind] or len(met[kind]) == OF_ONE_SHAPE:
            continue
        met[kind].add(address)
        taken, response = timed(http, address, repeats)
        times[kind] += taken
        for link in Links(response.text).found:
            target = urljoin(str(response.url), link).partition("#")[0].removeprefix(str(http.base_url).rstrip("/"))
            if target.startswith(WORKSPACE):
                todo.append(target)
    return times


def command_times(home: Path, arguments: list[str], repeats: int) -> list[float]:
    """One start is not counted: it compiles the bytecode that an install brings with it."""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    command, times = [Path(sys.executable).with_name("strop"), *arguments], []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        subprocess.run(command, env=environment | {"STROP_HOME": str(home)}, capture_output=True, check=True)
        times.append(time.perf_counter() - start)
    return times[1:]


def show(times: dict[str, list[float]], limit: float) -> int:
    """Return the number of misses."""
    print(f"\nmedian   worst  (ms; the limit is {limit * 1000:.0f})")
    for name, taken in sorted(times.items()):
        miss = "  MISS" if max(taken) >= limit else ""
        print(f"{statistics.median(taken) * 1000:6.0f}  {max(taken) * 1000:6.0f}  {name}{miss}")
    return sum(max(taken) >= limit for taken in times.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=1_000_000, help="There are as many feedback items and cases.")
    parser.add_argument("--versions", type=int, default=500)
    parser.add_argument("--repeats", type=int, default=5)
    size = parser.parse_args()
    if size.runs < 1_000 or size.versions < 5 or size.repeats < 1:
        parser.error("It takes at least 1,000 runs, 5 versions and 1 repeat.")
    with running() as api, httpx2.Client(base_url=api.url, trust_env=False, follow_redirects=True, timeout=60) as http:
        start = time.perf_counter()
        long_life.seed(api, size.runs, size.versions)
        print(f"Seeded {size.runs:,} runs and {size.versions} versions in {time.perf_counter() - start:.0f} s.")
        http.get(api.sign_in_link(), follow_redirects=False)
        pages = crawl(http, size.repeats)
        for address in hard_pages(size.runs, size.versions):
            pages[address] += timed(http, address, size.repeats)[0]
        commands = [["status"], ["status", NAME], ["why", NAME, "topics.txt"], ["why", NAME, "topics.txt:5"]]
        started = {f"strop {' '.join(words)}": command_times(api.home.path, words, size.repeats) for words in commands}
        pages |= rating_times(api, http, size.repeats)
    misses = show(pages, PAGE_LIMIT) + show(started, STATUS_LIMIT)
    print(f"\n{len(pages)} kinds of page. Misses: {misses}. Load average: {os.getloadavg()[0]:.1f}")
    sys.exit(1 if misses else 0)


if __name__ == "__main__":
    main()
