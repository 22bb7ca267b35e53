"""What an ATen graph only names: the user's operators and Triton kernels, and process groups.

Each is described as plain data in the driver, and stood in for on a graph actor. None of the user's modules
is imported there.
"""
