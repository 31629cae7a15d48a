"""Ranks the rows of a table by anomaly score, for `isolarm score`."""
