"""Leaf helpers that import nothing else from isolarm. Not part of the plugin contract."""
