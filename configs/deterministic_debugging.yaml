# Reproduce a leak: the same steps every time, nothing compiled by the guard, and small growth diagnosed early.
#   python train.py fit --config your.yaml --config deterministic_debugging.yaml
seed_everything: 0
trainer:
  deterministic: true  # deterministic algorithms only, in cuDNN too
  benchmark: false  # cuDNN does not pick its kernels by timing them
  callbacks+:  # the + adds to your own callbacks
    - class_path: guardtrain.MemoryGuard
      init_args:
        fallback: []  # changing the compile backend would change rounding and dropout masks
        max_growth: 32MiB
