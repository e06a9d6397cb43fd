"""Forward convolutions, channels last, as matrix products on the tensor cores."""
