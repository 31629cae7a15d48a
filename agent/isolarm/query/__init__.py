"""Typed reads for the API, the page and the commands."""
