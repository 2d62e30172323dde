"""The adapter for `torch.distributed.pipelining`."""
