"""The decisions about remedies: repeating a release, replacing workers, and skipping batches."""
