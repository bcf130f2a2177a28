"""The command `guardtrain doctor`."""
