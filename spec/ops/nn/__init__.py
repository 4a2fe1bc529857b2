"""The ops of neural networks, which the array API standard does not have."""
