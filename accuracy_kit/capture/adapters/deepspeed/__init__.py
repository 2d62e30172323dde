"""The adapter for DeepSpeed. It never imports DeepSpeed."""
