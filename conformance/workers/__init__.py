"""Runs models in a separate process for each framework, and sends back NumPy arrays."""
