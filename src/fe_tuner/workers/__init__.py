"""A Bench in another process, with a deadline on each call."""
