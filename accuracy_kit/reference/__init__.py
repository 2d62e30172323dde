"""The reference training: a small MoE transformer on real ranks. `python -m accuracy_kit.reference` runs a job."""
