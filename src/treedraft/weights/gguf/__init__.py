"""GGUF models, made to look like ordinary repositories: a config, a tokenizer, and tensors under their usual names."""
