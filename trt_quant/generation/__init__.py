"""Language models: one engine with a key-value cache, and transformers' generation loop around it."""

DESCRIPTION = "language_model.json"
"""The attachment by which a compiled model is known to be one. See `description`."""
