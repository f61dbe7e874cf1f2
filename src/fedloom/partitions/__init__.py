"""Splitting a data set among clients."""
