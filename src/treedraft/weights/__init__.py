"""From a folder or the hub to tensors that the kernels can read."""
