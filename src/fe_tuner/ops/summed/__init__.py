"""A product that also gives sums, or statistics, for each channel of its result."""
