"""Cross-silo runs: each real site keeps its own data, and decides what may be done with it."""
