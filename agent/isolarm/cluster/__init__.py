"""Scaling out on NATS JetStream: agents publish windows, and workers score them."""
