"""Code shared with the built-in plugins. It is not a stable API."""
