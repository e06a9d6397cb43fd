"""How a graph is run: a Program of cuDNN plans and small kernels."""
