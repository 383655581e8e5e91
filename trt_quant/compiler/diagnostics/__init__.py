"""Collects the report, and finds performance problems."""
