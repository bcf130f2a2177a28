"""The one table of the private names that guardtrain uses, and the one class that patches them."""
