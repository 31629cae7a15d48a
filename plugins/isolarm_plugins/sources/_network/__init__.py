"""Transports shared by the listening sources. They receive bytes, and leave formats to parsers."""
