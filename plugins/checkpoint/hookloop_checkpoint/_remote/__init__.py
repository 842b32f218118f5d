"""Keeps a run in object storage. docs/remote.md has the layout and the reasons."""
