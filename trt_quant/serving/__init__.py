"""Packages engines for TorchServe and Triton. Only what runs inside TorchServe loads torch."""
