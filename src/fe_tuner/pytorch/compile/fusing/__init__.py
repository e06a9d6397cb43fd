"""Fuses layers. The module of each kind of layer has its `TARGETS`, and yields `proposals` for one, best first."""
