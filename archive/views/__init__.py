"""Figures and HTML from an archive. Each is built and returned, and never shown. None reads a prompt."""
