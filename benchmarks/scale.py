"""What thousands of idle agents cost, and whether a long past slows the start of a cycle.

Usage: python -m benchmarks.scale [--only idle|past] [--agents 5000] [--as-lost 500] [--span 60] [--items 1000000]
"""

import argparse
import asyncio
import os
import sys

from benchmarks import scale_idle, scale_past

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", choices=["idle", "past"])
    parser.add_argument("--agents", type=int, default=5_000)
    parser.add_argument("--as-lost", type=int, default=500, help="how many of them read their own records")
    parser.add_argument("--span", type=float, default=60, help="seconds for which the idle agents are watched")
    parser.add_argument("--items", type=int, default=1_000_000, help="compared with a tenth as many")
    options = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    met = []
    if options.only != "past":
        met.append(asyncio.run(scale_idle.measure(options.agents, max(options.as_lost, 1), options.span)))
    if options.only != "idle":
        met.append(scale_past.measure(options.items))
    print(f"Load {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores")
    sys.exit(not all(met))
