"""The records, laid out for a person. Nothing here changes the course of the loop.

`story` tells a cycle, `quality` an agent over time, and `browsing` its runs, feedback and cases. A proposal is reviewed
with `diffs` and `editing`. `blame` and `origins` answer `strop why`; `rerun` and `histories` serve debugging.
"""
