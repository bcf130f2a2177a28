"""The glue between a Trainer and `guardtrain.resume`."""
