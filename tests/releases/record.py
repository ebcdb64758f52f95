"""Saves what users of this version store and call, but for the histories. `scripts/record-release` runs it."""

import asyncio
import gzip
import hashlib
import json
import os
import re
import socket
import tempfile
import zlib
from pathlib import Path

import httpx2
from temporalio.api.history.v1 import History
from temporalio.client import Client

import strop
from strop.client.api import Api
from strop.core.agent.manifest import parse_manifest
from strop.store import backups, database, schema
from strop.workers import history_archiver
from tests.helpers.record_histories import Scenes, scrub
from tests.helpers.stack import Stack
from tests.releases import surface

ROOT = Path(__file__).parents[2]
FOLDER = Path(__file__).parent / strop.__version__
# These leave no path or address of this machine in the records.
SCENES = ("reviewing", "cooling", "reverting", "refusing", "returning")
LISTS = ("versions", "cycles", "log", "lessons", "routing", "runs", "feedback", "cases")


def checksums():
    return {str(number): hashlib.sha256(script.encode()).hexdigest() for number, script in schema.scripts().items()}


def save(name, value):
    text = json.dumps(value, indent=1, sort_keys=True) + "\n"
    (FOLDER / name).write_bytes(gzip.compress(text.encode(), mtime=0) if name.endswith(".gz") else text.encode())


def manifests():
    """Each as it is written and as it is understood, with its defaults."""
    folders = [*sorted(ROOT.glob("examples/*/")), ROOT / "strop/starter/files", ROOT / "strop/demo/router"]
    texts = [path.read_text() for folder in folders for path in folder.glob("strop.toml")]
    texts.append((Path(__file__).parent / "every_table.toml").read_text())
    return [{"text": text, "meaning": parse_manifest(text.encode()).model_dump(mode="json")} for text in texts]


def replies(http):
    """What the API tells of the records."""
    paths = ["/v1/tokens", "/v1/workspace"]
    for agent in SCENES:
        base = f"/v1/agents/{agent}"
        paths += [f"{base}/{name}" for name in LISTS]
        for version in http.get(f"{base}/versions").json():
            paths += [f"{base}/{name}?version={version['version']}" for name in ("files", "report")]
        paths += [f"{base}/cycles/{number}" for number in range(1, http.get(base).json()["cycles"] + 1)]
    found = {path: http.get(path).raise_for_status().json() for path in paths}
    for path in (f"/v1/agents/{agent}/problems" for agent in SCENES):  # shares are of the last days, so they change
        problems = http.get(path).raise_for_status().json()
        found[path] = [{name: each[name] for name in each if not name.endswith("share")} for each in problems]
    return found


async def back_up(stack):
    async with await database.connect(stack.database_url) as pool:
        await history_archiver.sweep(await Client.connect(stack.temporal_address), pool)
        stack.process("supervisor").suspend()  # so that no later history is added
        try:
            stack.kill("worker")
            for run, packed in await pool.fetch("select id, history from histories"):
                history = History.FromString(zlib.decompress(packed))
                scrub(history, rf"{re.escape(str(ROOT))}|(?<=@){re.escape(socket.gethostname())}")
                packed = zlib.compress(history.SerializeToString())
                await pool.execute("update histories set history = $2 where id = $1", run, packed)
            await backups.write(stack.database_url, FOLDER / "database.backup")
        finally:
            stack.process("supervisor").resume()


def main():
    FOLDER.mkdir(exist_ok=True)
    os.environ["LOGNAME"] = "owner"  # requests are made in this name
    with tempfile.TemporaryDirectory() as home, Stack(Path(home)) as stack, Api(stack.url, stack.token) as api:
        scenes = Scenes(stack, api, None, None)
        for name in SCENES:
            getattr(scenes, name)()
        headers = {"Authorization": f"Bearer {stack.token}"}
        with httpx2.Client(base_url=stack.url, headers=headers, trust_env=False) as http:
            http.post("/v1/tokens", json={"role": "read", "name": "reader"}).raise_for_status()
            save("replies.json.gz", replies(http))
            save("openapi.json.gz", http.get("/openapi.json").json())
        asyncio.run(back_up(stack))
    (FOLDER / "database.backup").chmod(0o644)
    save("surface.json.gz", surface.of_code())
    save("manifests.json.gz", manifests())
    save("migrations.json", checksums())


if __name__ == "__main__":
    main()
