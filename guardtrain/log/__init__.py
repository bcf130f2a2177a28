"""The log of a job, which is a set of TensorBoard event files with curves and JSON records.

`write` runs inside the job, and `read` runs in another process. They share only `format`, so start reading there.
"""
