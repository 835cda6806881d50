"""Saved fits, and the export to ArviZ."""
