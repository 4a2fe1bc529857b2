"""`isolayer bench`: times the specs of a file with kernels and without."""
