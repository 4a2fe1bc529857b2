"""The checks, with a file for each. They compare what a worker observed with the oracle."""
