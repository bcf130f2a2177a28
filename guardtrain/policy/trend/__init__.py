"""Detector and forecast: numbers in, numbers out."""
