"""Who holds the memory, and which line made it."""
