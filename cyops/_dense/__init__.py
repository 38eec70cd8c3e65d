"""What Linear and Conv1d run on: their options, and the packed product with its gradients."""
