"""The public callbacks. Their hooks are in `guardtrain.integrations.lightning`."""
