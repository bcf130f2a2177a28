"""Which job and fit this is, and which checkpoint it carries on from."""
