"""The processes of tensor parallelism. Rank 0 leads: it alone decides, and the others carry out its orders."""
