"""The decisions. Observations go in and actions come out; nothing here imports torch, reads a clock or has words."""
