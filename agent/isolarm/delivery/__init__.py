"""From alerts to sinks: who is told what and when, and the queues on the way."""
