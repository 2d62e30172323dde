"""Megatron-Core and Megatron-LM. Nothing here imports them: it looks only at what the training has loaded."""
