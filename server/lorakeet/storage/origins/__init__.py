"""One class for each kind of place that files can be read from."""
