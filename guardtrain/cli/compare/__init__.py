"""The command `guardtrain compare`, which measures the user's model on each rung, in a fresh process each.

Start at `command`, which starts the child processes and prints the `table`. A child runs `measure_rung`: it loads the
`workload`, and runs its steps under a `meter`. A LightningModule runs through a Trainer, in `metered_run`.
"""
