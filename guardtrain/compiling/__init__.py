"""Rungs, the ladder, and putting them on a model."""
