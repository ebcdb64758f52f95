"""Candidates are made, and one is chosen.

A patch comes from `examples`, from the `numeric` search, from the mechanic's `repairs`, from the owner's `telling`, or
from a `crossover` of two others. `search` chooses which to make and keep, and `candidates` is the record of it.
"""
