"""The Lightning suite: thin adapters, and the only place that imports Lightning."""
