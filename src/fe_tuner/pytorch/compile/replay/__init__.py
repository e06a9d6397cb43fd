"""Replays a compiled region that waits for the host as one CUDA graph, with no change that its caller could see.

`region` reads what is needed from the FX graph, and `trial` times a size. `capture` is one graph, `captures` are a
region's, and `arena` is the memory that they share. `results` makes the outputs the caller's, and `copies` moves them
and the inputs. `replayer` runs a call. In training, `passes` lets both passes share one arena, with the `wiring`
between them. What is saved there is on `loans`, and `casts` keeps the gradients there small.
"""
