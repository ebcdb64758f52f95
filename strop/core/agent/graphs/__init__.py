"""Graphs of model and tool nodes as values. The guards and the SDK's runner share these."""
