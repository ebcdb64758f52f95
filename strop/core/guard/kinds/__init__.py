"""One module for each kind of file: how a model edits it, and what no patch may break in it."""
