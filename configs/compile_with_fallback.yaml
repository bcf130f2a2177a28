# Compile the model, and fall back to the next backend in the list if one fails to compile or leaks.
#   python train.py fit --config your.yaml --config compile_with_fallback.yaml
trainer:
  callbacks+:  # the + adds to your own callbacks
    - class_path: guardtrain.MemoryGuard
      init_args:
        compile: default  # or reduce-overhead, max-autotune, ...
        fallback: [aot_eager, eager]
        max_growth: 1GiB  # after this much growth, try the next backend to see whether the growth stops
