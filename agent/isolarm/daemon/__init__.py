"""The running service: it only connects the other parts."""
