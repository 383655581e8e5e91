"""From the user's model and inputs to an exported graph."""
