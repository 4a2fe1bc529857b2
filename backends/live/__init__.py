"""What users do to a live model: read its state, move, cast, prune, and explain its gradients."""
