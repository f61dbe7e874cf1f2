"""PKD (arXiv 2411.15403): experts teach the global model the classes that it confuses."""

from fedloom.methods.pkd.method import PKD as PKD
