"""Parity between two files of tokens' log-probabilities."""
