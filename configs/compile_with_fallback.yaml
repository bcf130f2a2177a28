# Compile the model, and step down the ladder if a rung fails to compile or leaks.
#   python train.py fit --config your.yaml --config compile_with_fallback.yaml
trainer:
  callbacks+:  # the + adds to your own callbacks
    - class_path: guardtrain.MemoryGuard
      init_args:
        compile: default  # or reduce-overhead, max-autotune, ...
        fallback: [aot_eager, eager]
        max_growth: 1GiB  # growth beyond this starts a trial on the next rung
