"""Rewrites an exported graph into one that the converters take. `passes` has the order."""
