"""The Triton kernels that a program launches itself. Nothing here imports Inductor."""
