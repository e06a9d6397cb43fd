"""Reading and writing workload files."""
