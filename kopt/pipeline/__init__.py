"""The commands, from a model to a bundle: build, verify, check and explain, and their steps."""
