"""What the SDK costs an application, and how fast a revert reaches it: python benchmarks/sdk.py"""

import argparse
import os
import subprocess
import sys
import time
from contextlib import ExitStack
from statistics import median

from service import running

import strop
from strop.core.agent.snapshot import File

NAME = "echo"
TICKET = "I ordered a card two weeks ago and it has still not arrived. Where is it?"
MANIFEST = (
    f'name = "{NAME}"\nentry = "agent.py:answer"\n[may_change]\n"prompt.md" = "prompt"\n[rollout]\nstages = [50]\n'
)

STARTING = f"""
import time
began = time.perf_counter()
import strop
agent = strop.Agent("{NAME}")
print(time.perf_counter() - began)
assert agent.run().version
"""

# For each line of input it waits for a rollout, then prints when that ended. It looks every 20 ms.
CLIENT = f"""
import sys, time
import strop
agent = strop.Agent("{NAME}", directory=sys.argv[1], wait=60)
for _ in sys.stdin:
    while agent.routing.live == agent.routing.stable:
        time.sleep(0.02)
    print("ready", flush=True)
    while agent.routing.live != agent.routing.stable:
        time.sleep(0.02)
    print(time.time(), flush=True)
""".lstrip()


def folder(prompt):
    texts = {"strop.toml": MANIFEST, "agent.py": "def answer(ticket):\n    return ticket\n", "prompt.md": prompt}
    return {path: File(text.encode()) for path, text in texts.items()}


def spread(seconds, unit, scale):
    ordered = sorted(seconds)
    tail = f"p99 {ordered[int(len(ordered) * 0.99)] * scale:,.0f} {unit}, " if len(ordered) >= 1_000 else ""
    return f"median {median(ordered) * scale:,.0f} {unit}, {tail}most {ordered[-1] * scale:,.0f} {unit}"


def overhead(runs):
    """Mid-rollout, so that each run is hashed, and paced, so that sending goes on in the background."""
    took = []
    with strop.Agent(NAME) as agent:
        for number in range(runs):
            began = time.perf_counter()
            with agent.run(TICKET, subject=f"user-{number}") as run:
                run.output = run.files["prompt.md"]
            took.append(time.perf_counter() - began)
            if number % 20 == 19:
                time.sleep(0.01)
        assert agent.flush(120)
    return took


def calls(count):
    took = []
    with strop.Agent(NAME) as agent:
        for number in range(count):
            began = time.perf_counter()
            assert agent.call(TICKET, subject=f"user-{number}").output == TICKET
            took.append(time.perf_counter() - began)
    return took


def starts(count, bytecode):
    """With bytecode, as an installed package has. The first start writes it, and is not counted."""
    env = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    command = [sys.executable, "-X", f"pycache_prefix={bytecode}", "-c", STARTING]
    return [float(subprocess.check_output(command, env=env)) for _ in range(count + 1)][1:]


def reverts(api, clients, count):
    """From asking for a rollback until the last client has it. Each is a process with a cache of its own."""
    took = []
    with ExitStack() as stack:
        processes = []
        for number in range(clients):
            command = [sys.executable, "-c", CLIENT, api.home.path / f"client-{number}"]
            process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
            processes.append(stack.enter_context(process))
            stack.callback(process.terminate)
        for attempt in range(count):
            api.register(folder(f"edit {attempt}"))
            for process in processes:
                process.stdin.write(b"\n")
            assert all(process.stdout.readline() == b"ready\n" for process in processes)
            time.sleep(1)
            asked = time.time()
            api.ask(NAME, "rollback")
            took.append(max(float(process.stdout.readline()) for process in processes) - asked)
    return took


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=20_000)
    parser.add_argument("--clients", type=int, default=50)
    options = parser.parse_args()
    with running() as api:
        os.environ["STROP_HOME"] = str(api.home.path)
        api.register(folder("first"))
        print("import and Agent, 20 starts:", spread(starts(20, api.home.path / "bytecode"), "ms", 1e3), flush=True)
        took = reverts(api, options.clients, 5)
        print(f"a revert reaching {options.clients} clients, 5 times:", spread(took, "ms", 1e3), flush=True)
        api.register(folder("last"))
        print(f"agent.run, {options.runs:,} runs:", spread(overhead(options.runs), "µs", 1e6), flush=True)
        print("agent.call, 2,000 calls:", spread(calls(2_000), "µs", 1e6))
    print(f"{os.cpu_count()} cores, load average {os.getloadavg()[0]:.1f}")


if __name__ == "__main__":
    main()
