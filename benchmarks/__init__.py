"""Measures trt_quant beside its peers. ``python -m benchmarks --help`` lists the commands."""
