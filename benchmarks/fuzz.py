"""Fuzz Strop's own parsers with atheris: `python -m benchmarks.fuzz [--seconds N] [TARGET ...]`.

Each parser first gets its sound inputs with one thing wrong, at full speed, and then what atheris breeds by coverage.
A parser may accept an input, or refuse it with its own error. Any other error is a fault, and so is an input that
takes more than the caps on time or memory. The shortest input of each kind of fault is kept in --keep.
"""

import argparse
import json
import os
import random
import resource
import signal
import subprocess
import sys
import tempfile
import time
import traceback
import warnings
from contextlib import suppress
from pathlib import Path

LONGEST_INPUT = 2**16
MOST_SECONDS = 1  # of the processor, for one input
TRACING = 5  # times slower
MOST_MEMORY = 2 * 2**30
UNTRACED = ["strop.server", "strop.store", "strop.telemetry", "strop.workflows"]
ODD_VALUES = (
    *(None, True, 0, -1, 2**63, 10**400, 1e308, float("nan"), float("inf"), "", " ", "\0", "\ud800", "²", "9" * 5_000),
    *([], {}, [None], [[]], [{}], {"": None}, "[]", "{}", "{{a}}", "nan", "1e999"),
)
ODD_TEXTS = (b"\0", b"\r", b"\xff", b"\\ud800", b"9" * 5_000, b"1e999", b"nan", b"-", "²\u2028İ".encode(), b"*", b"[")
FILLERS = (b" ", b"\n", b"a", b"1", b"a.", b"[", b"{", b"{{", b"(", b"<!--", b'"', b"\\", b",", b"%", b"- a\n", b":")


class SlowInput(BaseException):
    """Not an Exception, which a parser might catch."""


def with_an_odd_value(value, chance):
    if isinstance(value, dict | list) and value and chance.random() < 0.9:
        place = chance.choice(list(value) if isinstance(value, dict) else range(len(value)))
        if chance.random() < 0.05:
            del value[place]
        else:
            value[place] = with_an_odd_value(value[place], chance)
        return value
    return chance.choice([*ODD_VALUES, [value], {"a": value}])


def swollen(data, chance):
    """With one piece repeated often enough to show a slow path."""
    start = chance.randrange(len(data) + 1)
    piece = chance.choice((chance.choice(FILLERS), data[start : start + chance.choice((1, 2, 3, 8, 30))])) or b" "
    return data[:start] + piece * ((LONGEST_INPUT - len(data)) // len(piece)) + data[start:]


def odd(data, chance):
    """Changing bytes seldom gets past a JSON parser, so JSON mostly has a value changed."""
    if chance.random() < 0.8:
        with suppress(ValueError, RecursionError):
            return json.dumps(with_an_odd_value(json.loads(data), chance)).encode()
    start = chance.randrange(len(data) + 1)
    return data[:start] + chance.choice(ODD_TEXTS + FILLERS) + data[start + chance.choice((0, 1, 3, 8)) :]


def kind_of(error):
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if "/strop/" in frame.filename]
    return f"{type(error).__name__} in {Path(frames[-1].filename).stem}.{frames[-1].name}" if frames else repr(error)


def too_slow(*_):
    raise SlowInput


class Trial:
    """One parser, and what came of its inputs."""

    def __init__(self, name, keep, most_seconds):
        from benchmarks.fuzz_targets import REFUSALS, TARGETS

        self.name, self.keep, self.most_seconds, self.refusals = name, keep, most_seconds, REFUSALS
        self.parse, self.seeds = TARGETS[name]
        self.inputs, self.refused, self.faults = 0, 0, {}

    def feed(self, data):
        self.inputs += 1
        try:
            signal.setitimer(signal.ITIMER_PROF, self.most_seconds)
            try:
                self.parse(data)
            finally:
                signal.setitimer(signal.ITIMER_PROF, 0)
        except self.refusals:
            self.refused += 1
        except (Exception, SlowInput) as error:
            if len(data) < self.faults.get(kind := kind_of(error), len(data) + 1):
                self.faults[kind] = len(data)
                stem = f"{self.name}-{kind[:80]}".replace(" ", "-").replace("/", "-")
                (self.keep / f"{stem}.input").write_bytes(data)
                (self.keep / f"{stem}.txt").write_text(traceback.format_exc(), errors="replace")


def sweep(trial, seconds):
    chance = random.Random()
    for spoil in (odd, swollen):
        until = time.process_time() + seconds / 2
        while time.process_time() < until:
            trial.feed(spoil(chance.choice(trial.seeds), chance))


def breed(name, seconds, keep, work):
    """In a process of its own, since libFuzzer never returns."""
    import atheris

    tempfile.tempdir = str(work)
    with atheris.instrument_imports(include=["strop"], exclude=UNTRACED):
        trial = Trial(name, keep, MOST_SECONDS * TRACING)
    (corpus := work / "corpus").mkdir()
    for number, seed in enumerate(trial.seeds):
        (corpus / str(number)).write_bytes(seed)
    until = time.process_time() + seconds

    def feed(data):
        trial.feed(data)
        if time.process_time() > until:
            print(json.dumps([trial.inputs, trial.refused, trial.faults]), flush=True)
            os._exit(0)

    def mutate(data, longest, seed):
        if (chance := random.Random(seed)).random() < 0.5 or not data:
            return odd(data, chance)[:longest]
        return atheris.Mutate(data, min(longest, len(data) + 100))

    flags = [f"-max_len={LONGEST_INPUT}", f"-artifact_prefix={keep}/{name}-"]
    atheris.Setup([sys.argv[0], str(corpus), *flags], feed, custom_mutator=mutate)
    atheris.Fuzz()


def run(name, seconds, keep):
    sweep(trial := Trial(name, keep, MOST_SECONDS), seconds / 2)
    with tempfile.TemporaryDirectory(prefix="strop-fuzz-") as work:
        command = [sys.executable, "-m", __spec__.name, name, f"--seconds={seconds}", f"--keep={keep}", "--work", work]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    inputs, refused, faults = (
        (0, 0, {f"death: {done.stderr[-500:]}": 0}) if done.returncode else json.loads(done.stdout)
    )
    return trial.inputs + inputs, trial.refused + refused, [*(trial.faults | faults)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", help="default: all")
    parser.add_argument("--seconds", type=int, default=30, help="of the processor, for each target")
    parser.add_argument("--keep", type=Path, default=Path(tempfile.gettempdir(), f"strop-faults-{time.time():.0f}"))
    parser.add_argument("--work", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    signal.signal(signal.SIGPROF, too_slow)
    resource.setrlimit(resource.RLIMIT_DATA, (MOST_MEMORY, MOST_MEMORY))
    if options.work:
        breed(options.targets[0], options.seconds / 2, options.keep, options.work)
    from benchmarks.fuzz_targets import TARGETS

    if unknown := set(options.targets) - set(TARGETS):
        parser.error(f"there is no target {min(unknown)}. Choose from: {', '.join(TARGETS)}")
    options.keep.mkdir(parents=True, exist_ok=True)
    total = faults = 0
    for name in options.targets or TARGETS:
        inputs, refused, kinds = run(name, options.seconds, options.keep)
        total, faults = total + inputs, faults + len(kinds)
        print(f"{name:14}{inputs:>9,} inputs{refused:>9,} refused   {'; '.join(kinds) or 'no fault'}", flush=True)
    print(f"{total:,} inputs, {faults} kinds of fault" + (f", kept in {options.keep}" if faults else ""))
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
