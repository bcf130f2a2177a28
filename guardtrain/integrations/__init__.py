"""The glue between a training loop and the engine, which knows no Trainer."""
