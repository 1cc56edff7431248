"""A module's graph as layers that the C++ kernels know."""
