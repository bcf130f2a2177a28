"""Attributing tensors to the modules, operators and lines that made them."""
