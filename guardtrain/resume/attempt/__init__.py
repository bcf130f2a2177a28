"""What makes each attempt of `guardtrain run` start as the first did: its random state and the script's files."""
