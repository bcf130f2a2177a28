# Options for the guard that GUARDTRAIN adds to an unedited script. Every key may be left out.
#   GUARDTRAIN=guard.yaml python train.py
compile: false
fallback: [aot_eager, eager]
max_growth: 512MiB
host_limit: 90%
on_limit: stop
ignore:
  - "model.replay*"
dirpath: checkpoints
