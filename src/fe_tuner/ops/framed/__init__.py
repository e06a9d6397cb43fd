"""A convolution in a frame: with a prologue on its input, or with tensors that are slices of larger buffers."""
