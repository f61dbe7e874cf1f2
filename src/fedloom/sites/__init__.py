"""Runs between real sites, each of which keeps its own data. Flower carries the messages."""
