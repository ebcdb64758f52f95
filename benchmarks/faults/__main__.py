"""Runs a Strop of its own under faults, and checks that its promises hold. Exits with 1 if one does not.

python -m benchmarks.faults [SCENARIO] [--seed N] [--plant NAME]
"""

import argparse
import asyncio
import atexit
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.faults import scenarios
from benchmarks.faults.cluster import Cluster
from benchmarks.faults.diary import AFTER, BEFORE, DONE, SERVED, Diary
from benchmarks.faults.ledger import Webhook
from benchmarks.faults.plants import PLANTS
from benchmarks.faults.run import Run
from benchmarks.faults.team import Team
from strop.home import Home

# Each scenario, with its agents, kills, seconds between an agent's batches, and shortest cooldown.
SCENARIOS = {
    "full": (scenarios.full, 20, 200, 15, 60),
    "short": (scenarios.short, 2, 4, 1, 10),
    "terminations": (scenarios.terminations, 4, 0, 2, 10),
    "two-workers": (scenarios.two_workers, 6, 20, 2, 20),
    "full-disk": (scenarios.full_disk, 4, 0, 2, 20),
}
SMALL_DISK = "400m"


def parse():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.faults", description=__doc__.splitlines()[0])
    parser.add_argument("scenario", nargs="?", choices=SCENARIOS, default="full")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--plant", choices=PLANTS, action="append", default=[], help="patch this bug into the worker")
    parser.add_argument("--agents", type=int)
    parser.add_argument("--kills", type=int)
    parser.add_argument("--pace", type=float, help="seconds between an agent's batches")
    parser.add_argument("--cooldown", type=int, help="seconds; some agents have twice or three times as long")
    parser.add_argument("--rate", type=float, default=0.1, help="the share of activity attempts that are made to fail")
    parser.add_argument("--patience", type=float, default=180, help="seconds to wait for any one thing")
    parser.add_argument("--logs", type=Path, help="keep the logs in this folder; a run that fails keeps them anyway")
    parser.add_argument("--own-mounts", action="store_true", help=argparse.SUPPRESS)
    _, agents, kills, pace, cooldown = SCENARIOS[parser.parse_args().scenario]
    parser.set_defaults(agents=agents, kills=kills, pace=pace, cooldown=cooldown)
    return parser.parse_args()


def enter_own_mounts():
    """Start again in a mount namespace, so that the small disk is seen by nobody else and goes when the run does."""
    unshare = ["unshare", "--mount", *(["--map-root-user"] if os.geteuid() else [])]
    if not shutil.which("unshare") or subprocess.run([*unshare, "true"]).returncode:
        sys.exit("This scenario needs `unshare` and a mount namespace, which this machine does not allow.")
    os.execvp("unshare", [*unshare, sys.executable, "-m", "benchmarks.faults", *sys.argv[1:], "--own-mounts"])


def summarise(run):
    diary, kills = run.diary, run.cluster.kills
    print(f"\n{kills.total()} SIGKILLs" + "".join(f", {count} of the {role}" for role, count in sorted(kills.items())))
    print(*run.remarks, sep="\n", end="\n" if run.remarks else "")
    print(f"{diary.total(DONE):,} activities completed")
    print(f"{diary.total(BEFORE):,} failures injected before a side effect, and {diary.total(AFTER):,} after one")
    served, unreached = len(diary.counts[SERVED]), diary.unreached()
    print(f"{served - len(unreached)} of {served} activities failed on both sides", end="")
    print(f"; never reached: {', '.join(unreached)}" if unreached else "")
    for name, count in run.work.items():
        print(f"{count:8,} {name}")
    print("Senders tried again after:")
    for (status, text), count in run.doors.refusals.most_common():
        print(f"{count:8,} {status}: {text}")
    print("\n".join(["", *(f"FAULT {finding}" for finding in run.findings)]) or "\nEvery check holds.")


def main():
    options = parse()
    small_disk = options.scenario == "full-disk"
    if small_disk and not options.own_mounts:
        enter_own_mounts()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    scratch = Path(tempfile.mkdtemp(prefix="strop-faults-")).resolve()
    atexit.register(shutil.rmtree, scratch, ignore_errors=True)
    disk = scratch / "disk"
    disk.mkdir()
    if small_disk:
        subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={SMALL_DISK}", "tmpfs", disk], check=True)
        atexit.register(subprocess.run, ["umount", disk])
    home, diary = Home(disk / "home"), Diary(scratch / "diary")
    teams = [Team(number, options.seed, options.cooldown * (1 + number % 3)) for number in range(options.agents)]
    variables = {
        "FAULTS_DIARY": str(diary.path),
        "FAULTS_SEED": str(options.seed),
        "FAULTS_RATE": str(options.rate),
        "FAULTS_PLANTS": " ".join(options.plant),
        "ANTHROPIC_API_KEY": "made-up",  # for a model on loopback
    }
    with (
        Webhook({team.name: team.ledger for team in teams}) as webhook,
        Cluster(home, variables | webhook.variables, two_workers=options.scenario == "two-workers") as cluster,
    ):
        run = Run(options, cluster, diary, teams)
        run.say(f"{options.scenario}, seed {options.seed}, in {home.path}")
        asyncio.run(run.play(SCENARIOS[options.scenario][0]))
    summarise(run)
    if run.findings or options.logs:
        kept = shutil.copytree(home.logs, options.logs or f"{scratch}-logs", dirs_exist_ok=True)
        print(f"The logs are in {kept}.")
    sys.exit(bool(run.findings))


if __name__ == "__main__":
    main()
