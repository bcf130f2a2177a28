"""The format of the log, which is all that its writer and its readers share.

Start with `stage_log`, which is what the log has of one stage. `series` is the part of it that grows, for each rank.
`records` fills both in from the JSON records, `curves` holds the points, and `event_files` has the files' framing.
"""
