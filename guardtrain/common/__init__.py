"""The small pieces that every package uses: faults, sizes, cards, the console, and paths."""
