"""Checks the cuts of a graph against its traced pieces, and joins their code into one autograd function.

way -> (cut) -> (trace) -> wiring -> checks -> (generate) -> linker -> straight_code
"""
