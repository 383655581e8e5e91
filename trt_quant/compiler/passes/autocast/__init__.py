"""Computes an FP32 model in 16 bits: `choosing` picks the calls, and `casting` retypes them."""
