"""The results of a run: as data, as a table, as JSON and as an HTML page."""
