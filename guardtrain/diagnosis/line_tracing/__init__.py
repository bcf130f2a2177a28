"""Following the user's lines for a few steps, to see on which of them something changes."""
