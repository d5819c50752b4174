"""A layer's operations in C. They work in float32 and round once, and a row gets the same bits in any batch."""
