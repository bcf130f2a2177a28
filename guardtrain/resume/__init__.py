"""Resuming an interrupted fit with the result of an uninterrupted one, or refusing to. Nothing here needs a Trainer.

**Where is a resume refused?** `refusals` has the exception and the words of every reason. Each reason there has a name,
whose users are the places that refuse for it. `words` has what the guard says when it does not refuse.

- Which job this is: `job`, `claim` on its name, and the `ledger` of its fits.
- What is stored of a fit: `records`, with its `identity` and `source`. `keeper` writes a record and `leftovers`
  removes it. `plain_loop` does both for a loop without a Trainer.
- Which fit is resumed, and from which checkpoint: `choosing`.
- The program's state: `exact` saves and restores it, with the tools of `state`. `state_files` and `snapshot` store it.
- The position in the data, and the random generators: `position`.
- The loggers' runs: `loggers`. The script's files and its random start: `attempt`. Saving at SIGTERM: `signals`.

`guardtrain.integrations.lightning.resume` lists the order in which these act on a Trainer's fit.
"""
