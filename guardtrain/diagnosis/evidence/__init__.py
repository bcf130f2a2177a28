"""The stages of a diagnosis, one for each kind of evidence. runner.py has their order."""
