"""Runs a layer's methods: on symbols, to record a graph; or on NumPy, as the reference."""
