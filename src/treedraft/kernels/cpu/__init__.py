"""A layer's and a round's operations in C. They work in float32 and round once, and no batch changes a row's bits."""
