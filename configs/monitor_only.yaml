# Memory curves in TensorBoard, and nothing else: it never looks for leaks, changes the backend or stops the job.
#   python train.py fit --config your.yaml --config monitor_only.yaml
trainer:
  callbacks+:  # the + adds to your own callbacks
    - class_path: guardtrain.MemoryMonitor
