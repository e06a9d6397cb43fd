"""Finds and loads NVIDIA's libraries, and opens devices."""
