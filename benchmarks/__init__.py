"""Measurements of speed and memory. docs/reference/performance.md has the figures and the method."""
