"""What the user reads: the console, TensorBoard and the report."""
