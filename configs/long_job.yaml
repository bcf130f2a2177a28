# A job that runs for days: save and stop before a limit kills it, and keep a recent checkpoint in any case.
#   python train.py fit --config your.yaml --config long_job.yaml
# guardtrain.latest_checkpoint("checkpoints") gives the path to resume from, whichever of the two callbacks saved it.
trainer:
  callbacks+:  # the + adds to your own callbacks
    - class_path: guardtrain.MemoryGuard
      init_args:
        max_growth: 5%
        host_limit: 95%  # of the container's, the scheduler's or the machine's limit, whichever is tightest
        on_limit: stop
        dirpath: checkpoints
    - class_path: ModelCheckpoint  # the short name suits both of Lightning's namespaces
      init_args:
        dirpath: checkpoints
        every_n_train_steps: 1000
