"""The operations in Triton. Each gives a row the same bits whatever else is in its batch."""
