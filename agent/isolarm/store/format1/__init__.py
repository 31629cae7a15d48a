"""Conversions from format 1 to the current format.

Each module defines `convert_rows(rows: RowEditor)`, whose patterns refer to format 1 paths. Modules
run in alphabetical order, which matters only if two of them convert the same value. A daemon's
database, a partition's checkpoint and the notifier's checkpoint go through the same conversions.
"""
