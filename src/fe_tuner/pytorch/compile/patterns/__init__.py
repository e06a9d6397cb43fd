"""What of a model can be one graph. Each pattern has its `TARGETS`, and `proposals` for such a node, best first."""
