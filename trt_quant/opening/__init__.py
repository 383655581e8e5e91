"""From a name and a few words on shapes to a model and its inputs, for the command line and the servers.

`shapes` loads no torch, so that a mistake in a flag is reported at once.
"""
