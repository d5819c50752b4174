"""Reading checkpoints, and the transformer layers that targets and drafters are made of."""
