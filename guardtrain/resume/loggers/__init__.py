"""Having the loggers of a resumed fit log to the runs of the earlier attempts.

A logger opens its run before it is known whether the fit resumes, often at the script's own call. So each logger starts
as it would without the guard, in a second run. Once the fit is restored, the logger is moved to the first run, and that
is taken back to the checkpoint. The second run is removed if it only repeats the first one's start.

Start at `runs`. `base` has what each kind of logger has to offer, and `folders` and `services` have the kinds.
"""
