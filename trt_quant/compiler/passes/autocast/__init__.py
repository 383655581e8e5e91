"""Computes an FP32 model's float remainder in 16 bits: `choosing` picks the calls, and `casting` retypes them."""
