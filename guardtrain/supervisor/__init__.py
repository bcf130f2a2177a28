"""`guardtrain run`: the restarts, the process tree, and both ends of its protocol."""
