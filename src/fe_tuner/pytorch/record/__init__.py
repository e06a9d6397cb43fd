"""Writes down the graphs that a program would run, for `trace` and `recording`."""
