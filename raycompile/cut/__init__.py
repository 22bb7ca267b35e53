"""Cuts Dynamo's graph into pieces: layers that repeat, and parts to compile side by side. See docs/pieces.md.

    flow -> writes, safety, keys -> repeats, costs, images -> plan -> split

It reads no clock, and compiles nothing. What it foresees of writes and gradients only steers the cuts:
``link/checks.py`` decides from the traced pieces whether each is safe.
"""
