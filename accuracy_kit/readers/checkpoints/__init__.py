"""Read checkpoints without model code, and say how their tensors differ. Data stays in file mappings."""
