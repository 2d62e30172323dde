"""Observe a training run without changing a bit of it."""
