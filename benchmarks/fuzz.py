"""Fuzz Strop's own parsers with atheris: `python -m benchmarks.fuzz [--seconds N] [TARGET ...]`.

A parser may accept an input, or refuse it with its own error. Any other error is a fault, and so is an input that
takes more than the caps on time or memory. The shortest input of each kind of fault is kept in --keep.
"""

import argparse
import json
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
MOST_SECONDS = 3  # of the processor, for one input; tracing makes the code several times slower
MOST_MEMORY = 2 * 2**30
ODD_VALUES = (
    *(None, True, 0, -1, 2**63, 10**400, 1e308, float("nan"), float("inf"), "", " ", "\0", "\ud800", "²", "9" * 5_000),
    *([], {}, [None], [[]], [{}], {"": None}, "[]", "{}", "{{a}}", "nan", "1e999"),
)
ODD_TEXTS = (b"\0", b"\r", b"\xff", b"\\ud800", b"9" * 5_000, b"1e999", b"nan", b"-", "²\u2028İ".encode(), b"*", b"[")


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


def mutated(data, longest, seed, mutate):
    """Changing bytes seldom gets past a JSON parser, and never repeats a piece often enough to show a slow path."""
    chance = random.Random(seed)
    way, start = chance.random(), chance.randrange(len(data) + 1)
    end = start + chance.choice((1, 1, 2, 3, 8, 30))
    if way < 0.01:
        return (data[:start] + data[start:end] * (longest // (end - start) // 2) + data[end:])[:longest]
    if way < 0.1:
        return (data[:start] + chance.choice(ODD_TEXTS) + data[chance.choice((start, end)) :])[:longest]
    if way < 0.6:
        with suppress(ValueError, RecursionError):
            return json.dumps(with_an_odd_value(json.loads(data), chance)).encode()[:longest]
    return mutate(data, min(longest, len(data) + 100)) if data else b"a"


def kind_of(error):
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if "/strop/" in frame.filename]
    return f"{type(error).__name__} in {Path(frames[-1].filename).stem}.{frames[-1].name}" if frames else repr(error)


def fuzz(name, seconds, keep, work):
    """In a process of its own, which libFuzzer ends without a return. So the counts go to a file as they grow."""
    import atheris

    tempfile.tempdir = str(work)
    warnings.simplefilter("ignore")
    with atheris.instrument_imports(include=["strop"]):
        from benchmarks.fuzz_targets import REFUSALS, TARGETS
    parse, seeds = TARGETS[name]
    (corpus := work / "corpus").mkdir()
    for number, seed in enumerate(seeds):
        (corpus / str(number)).write_bytes(seed)
    counts = {"inputs": 0, "refused": 0, "faults": {}}
    tally = (work / "counts.json").open("w")

    def too_slow(*_):
        raise SlowInput

    def try_one(data):
        counts["inputs"] += 1
        try:
            signal.setitimer(signal.ITIMER_PROF, MOST_SECONDS)
            try:
                parse(data)
            finally:
                signal.setitimer(signal.ITIMER_PROF, 0)
        except REFUSALS:
            counts["refused"] += 1
        except (Exception, SlowInput) as error:
            kind = kind_of(error)
            if len(data) < counts["faults"].get(kind, LONGEST_INPUT + 1):
                counts["faults"][kind] = len(data)
                stem = f"{name}-{kind[:80]}".replace(" ", "-").replace("/", "-")
                (keep / f"{stem}.input").write_bytes(data)
                (keep / f"{stem}.txt").write_text(traceback.format_exc(), errors="replace")
        tally.seek(0)
        print(json.dumps(counts), file=tally, flush=True)

    signal.signal(signal.SIGPROF, too_slow)
    resource.setrlimit(resource.RLIMIT_DATA, (MOST_MEMORY, MOST_MEMORY))
    flags = [f"-max_total_time={seconds}", f"-max_len={LONGEST_INPUT}", f"-artifact_prefix={keep}/{name}-"]
    atheris.Setup(
        [sys.argv[0], str(corpus), "-timeout=120", *flags],
        try_one,
        custom_mutator=lambda data, longest, seed: mutated(data, longest, seed, atheris.Mutate),
    )
    atheris.Fuzz()


def run(name, seconds, keep):
    with tempfile.TemporaryDirectory(prefix="strop-fuzz-") as work:
        command = [sys.executable, "-m", __spec__.name, name, f"--seconds={seconds}", f"--keep={keep}", "--work", work]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
        if not (tally := Path(work, "counts.json")).exists():
            sys.exit(done.stderr[-2_000:])
        counts = json.loads(tally.read_text().partition("\n")[0])
    return counts["inputs"], counts["refused"], [*counts["faults"], *["the process died"] * bool(done.returncode)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", help="default: all")
    parser.add_argument("--seconds", type=int, default=30, help="for each target")
    parser.add_argument("--keep", type=Path, default=Path(tempfile.gettempdir(), f"strop-faults-{time.time():.0f}"))
    parser.add_argument("--work", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.work:
        fuzz(options.targets[0], options.seconds, options.keep, options.work)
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
