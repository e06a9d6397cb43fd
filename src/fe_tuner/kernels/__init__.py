"""Kernels in Triton. Only the compiler imports them, since a stored plan holds them compiled."""
