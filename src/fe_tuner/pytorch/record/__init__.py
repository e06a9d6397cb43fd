"""`trace` and `recording`: write down the graphs that a program would run."""
