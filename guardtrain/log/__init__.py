"""The log of a job, which is a set of TensorBoard event files."""
