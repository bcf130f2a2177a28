"""This is the project that the Hydra and LightningCLI programs train."""
