"""Decides which closed windows are anomalous. `source.Detection` is the entry point."""
