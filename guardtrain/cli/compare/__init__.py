"""The command `guardtrain compare`."""
