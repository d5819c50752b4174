"""The operations in PyTorch: their definitions, the CPU path, and the oracle for the Triton kernels."""
