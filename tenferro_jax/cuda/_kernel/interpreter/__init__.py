"""CUDA source on the CPU: built by the host's C++ compiler, with a fiber for each thread."""
