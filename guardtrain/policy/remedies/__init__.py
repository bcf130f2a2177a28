"""The decisions about the remedies that keep a job in its process.

cures.py repeats a release for as long as it works, recycling.py replaces DataLoader workers, spilling.py moves what is
kept to disk, and skipping.py limits how many batches may be skipped. Lower rungs are a remedy too, and have the package
compiling/.
"""
