"""Comparisons of methods, and the studies that are made of them."""
