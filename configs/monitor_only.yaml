# Memory curves in TensorBoard, and nothing else: no diagnosis, no fallback, no stop.
#   python train.py fit --config your.yaml --config monitor_only.yaml
trainer:
  callbacks+:  # the + adds to your own callbacks
    - class_path: guardtrain.MemoryMonitor
