"""How a job's ranks agree, through the c10d store that they have already. docs/architecture.md has the rules."""
