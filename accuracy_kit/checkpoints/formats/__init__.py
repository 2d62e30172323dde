"""One reader for each way to save tensors and settings."""
