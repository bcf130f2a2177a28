"""The format of the log, which is all that its writer and its readers share."""
