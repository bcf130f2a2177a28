"""The readers of the log, which run in another process than the job.

Start with `index`, which sorts event files into stages. `points` decodes their curves, and `old_logs` makes up for what
a log of release 0.1.0 lacks.
"""
