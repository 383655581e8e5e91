"""What a compiled model is made of, and how it runs."""
