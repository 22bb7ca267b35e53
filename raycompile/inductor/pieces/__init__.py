"""Cuts Dynamo's graph into pieces, so that a layer which repeats is compiled once. See docs/pieces.md.

    flow -> safety, keys -> repeats, costs -> plan -> split -> (Inductor, once a distinct piece) -> stitch

Only ``compiler`` and ``hooks`` know of Inductor. The rest takes an FX graph and reads no clock.
"""
