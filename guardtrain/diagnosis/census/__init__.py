"""A tree of what the program holds, and what two of them say of its growth."""
