"""Small parts that any layer may use."""
