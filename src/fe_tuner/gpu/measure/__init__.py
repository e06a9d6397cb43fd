"""Checks and times Programs."""
