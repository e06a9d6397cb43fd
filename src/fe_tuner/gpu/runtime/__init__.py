"""Builds or loads a Program, and runs it on the user's arrays."""
