"""Secure aggregation (Bonawitz et al., 2017), on the sparse graph of Bell et al. (2020)."""

from fedloom.parts.secure.part import SecureAggregation

__all__ = ["SecureAggregation"]
