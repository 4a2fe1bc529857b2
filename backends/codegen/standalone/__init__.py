"""Makes a generated file need only its framework and NumPy."""
