"""What users do to a live model: move, cast, prune, and explain its gradients."""
