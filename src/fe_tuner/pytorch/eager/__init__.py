"""`accelerate`: intercepts a model's calls, and runs each on a plan or on PyTorch."""
