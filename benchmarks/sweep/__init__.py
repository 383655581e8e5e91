"""Quantizes, saves, compiles and verifies a small model of each architecture of transformers and timm."""
