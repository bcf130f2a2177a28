"""The decisions about limits: when to save a safety checkpoint, and when to stop."""
