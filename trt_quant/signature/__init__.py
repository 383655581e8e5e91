"""Describes a model's inputs and outputs: their nesting, types and shape ranges.

`shapes` does not import torch, so that the command line can use it at once.
"""
