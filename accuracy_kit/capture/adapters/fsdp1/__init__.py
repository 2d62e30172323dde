"""The adapter for torch's `FullyShardedDataParallel`."""
