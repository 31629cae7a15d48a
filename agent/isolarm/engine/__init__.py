"""From batches to alerts, with no I/O, no clock and no threads."""
