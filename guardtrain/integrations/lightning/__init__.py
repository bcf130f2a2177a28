"""The glue between Lightning's Trainer and the engine."""
