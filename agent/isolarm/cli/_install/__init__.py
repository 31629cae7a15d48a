"""Installs the daemon on a host."""
