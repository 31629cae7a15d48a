"""Helpers of the parsers for metric exports: `json_series` and `report`."""
