"""The writer of the log, which runs inside the job.

Start with `run_log.py`. The training thread gives it points and records, and `background_writer.py` has a thread write
them to an event file (`writers.py`), which grows on a disk or in a bucket (`growing_file.py`).
"""
