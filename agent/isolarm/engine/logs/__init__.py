"""Extract metrics from log records, and find the lines that explain an alert."""
