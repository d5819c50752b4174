"""A layer's operations in C, for float32 on a CPU. A row gets the same bits in any batch."""
