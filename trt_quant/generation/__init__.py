"""Language models: one engine with a KV cache, and transformers' generation loop around it."""
