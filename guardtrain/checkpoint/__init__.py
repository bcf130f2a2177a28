"""Writing, finding, checking and pruning checkpoints."""
