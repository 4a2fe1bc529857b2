"""Normalising flows. A bijector's `forward` goes from the data to the latent space."""
