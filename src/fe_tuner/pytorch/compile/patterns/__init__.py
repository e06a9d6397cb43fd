"""The fusions. Each pattern has `TARGETS`, the operators that it starts at, and yields `proposals`, best first."""
