"""Convolutions: forward, both gradients, and transposed."""
