"""How a job's ranks agree, through the c10d store that they have already. The architecture page has the rules."""
