"""The Memory tab of TensorBoard, which `guardtrain report --html` writes as one file."""
