"""Reads the sources: their files, the forms of their samples, and their mix."""
