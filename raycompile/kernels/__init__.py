"""Turns Inductor's Triton, C++, CUDA and HIP builds into jobs."""
