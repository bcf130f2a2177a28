"""How a job's ranks agree, through the c10d store that they have already. docs/how-it-works/architecture.md has more."""
