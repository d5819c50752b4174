"""The parts of a transformer, over one rank's shard of the weights, and the KV cache that they fill."""
