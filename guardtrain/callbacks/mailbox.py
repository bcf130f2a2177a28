"""Callbacks that 0.1.0 pickled name this class."""

from guardtrain.callbacks.spawn_results import SpawnResults

Mailbox = SpawnResults
