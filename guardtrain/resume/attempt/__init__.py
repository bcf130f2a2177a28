"""Making each attempt of `guardtrain run` start as the first did, in its random state and in the script's files.

`guardtrain.autoload.startup` calls `startup` in each Python of an attempt, before the script's first line.
Therefore nothing here may import torch, NumPy, or anything else that is slow to import.

Random state
    Each process gets a name that is the same in every attempt. Its seeds follow from that name and the job's seed.

Files
    The *file journal* is an undo log that all processes share. Each save is a *mark* in it, and so is the start of an
    attempt. Before the first act on a file after a mark, an audit hook records how the file was, and keeps a copy if
    the act would lose its content. Going back to a checkpoint undoes all that follows its mark.

    A restarted script runs from its top up to where its fit would train. That is the *prelude*, and the journal is
    *replaying* meanwhile. Acts that would fail the second time, such as making a folder, are made to succeed. A name
    that is new on each start, such as a folder named by the time, becomes a link to the first attempt's. Then the files
    go back to the checkpoint's mark, which also undoes the prelude.

Start reading at `current`, which has all that a fit calls.

    current, script_files    what a fit does to the journal as it begins, saves, resumes and ends
    startup                  runs as each Python starts, and names the process
    setting                  what the run tells an attempt
    entropy                  seeds the generators
    hooks                    sees audit events and imports
    watcher                  turns audit events into acts on files
    callers, paths           tell who is acting, and whether the file is one of the script's
    recorder, pairing        record an act, and link a new name to an earlier attempt's
    log_folders              gives a logger the version that it had in an earlier attempt
    entries, journal, copies the journal's entries, its file, and the content that it keeps
    undo, handles            go back to a mark, with files that may be open
    obstacles                says why a restart is refused

The run's own side of this is `guardtrain.supervisor.job_start`.
"""
