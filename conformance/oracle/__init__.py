"""Works out what each case should give, and within what tolerance. It uses only NumPy."""
