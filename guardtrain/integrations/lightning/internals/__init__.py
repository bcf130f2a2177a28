"""The private names of Lightning that guardtrain uses, by topic."""
