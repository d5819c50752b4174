"""The operations in PyTorch: their definitions, the oracle for Triton and C, and what runs where neither does."""
