"""Pair a cached decode with a full pass, and samples with a batch, by cutting both taps to their shared tokens."""
