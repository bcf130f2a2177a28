"""Lightning's side of resuming. The work, and every refusal, is in `guardtrain.resume`.

`resumer.FitResumer` is what the stage calls. It has the others act, in this order:

=====================================  ==================  ============================================================
When                                   Module              What
=====================================  ==================  ============================================================
from `setup` on                        `follow_data`       Puts trackers between Lightning and the training loaders.
as Lightning would load a checkpoint   `pick_checkpoint`   Has rank 0 choose one, by how `identify` describes the fit.
just before the first epoch            `follow_state`      Takes the baseline of the program.
then, if there is a state file         `restore_state`     Loads the checkpoint, and writes the program's state back.
or, after a finished fit               `start_anew`        Undoes what an earlier start of this fit wrote to files.
as the epoch's batches begin           `restore_position`  Replays the data, and restores the random generators.
at each checkpoint from then on        `save_state`        Has `follow_state` write a state file beside it.
=====================================  ==================  ============================================================

The three modules for the state act only for a job that resumes. Any other fit with a guard that stops has only its
position saved, and restored if the script passes that checkpoint.
"""
