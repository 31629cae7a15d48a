"""The open incidents, and the decision which of their alerts are sent."""
