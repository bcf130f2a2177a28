"""The format of the log, which is all that its writer and its readers share.

Start with `stage_log`, which is what the log has of one stage. `records` fills that in from the JSON records, `curves`
holds its points, and `event_files` has the framing of TensorBoard's files.
"""
