"""Data too long to read at once: each partition is a problem of its own, and the statistics add up."""
