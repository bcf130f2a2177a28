"""The writer of the log, which runs inside the job."""
