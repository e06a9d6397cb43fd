"""Pointwise work as an expression: the table of functions, the syntax, and one emitter for each target."""
