"""Samples as vectors, from a pretrained backbone or from the user."""
