"""The glue between Lightning's Trainer and the engine.

Start at `hooks`, whose callback hands each hook to a `stage.Stage`. A stage lasts from `setup` to `teardown`, and owns
the session and every patch. It asks `features` which names the installed Lightning has, `describe`s the Trainer to the
engine, and has these do the rest:

- `between_steps` saves and stops where a resume can start, with `saving` and, for signals, `interruption`;
- `resume` resumes the fit, and `skipping` drops a batch that has run out of memory;
- `other_loggers` passes the curves on, and `spawn_results` the results of a spawned rank.

Lightning's private names are used only in `internals`.
"""
