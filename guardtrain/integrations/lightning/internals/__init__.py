"""The private names of Lightning that guardtrain uses. `guardtrain.patching.table` lists them all.

`moments` steps in where Lightning has no hook. `counters` explains and rewrites the counters from which Lightning
resumes. The other modules read or set what their names say.
"""
