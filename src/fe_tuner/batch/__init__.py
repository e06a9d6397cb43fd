"""Tunes many graphs on one or many GPUs, so that one graph's failure does not stop the others."""
