"""Requests for training, and the two trainers that serve them."""
