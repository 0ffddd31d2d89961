"""Moving trees of tensors, and loading checkpoints."""
