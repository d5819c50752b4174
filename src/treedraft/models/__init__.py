"""A file for each architecture, and what they share: the config, the decoder and a model's files."""
