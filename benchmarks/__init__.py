"""Measures fe_tuner beside its peers. Run each from the root of the repository, with python -m."""
