"""The reference training: a small MoE transformer on real ranks. `python -m accuracy_kit.trainer` runs a job."""
