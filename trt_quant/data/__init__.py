"""Calibration data, evaluation data and example inputs: from files, texts and media to batches."""
