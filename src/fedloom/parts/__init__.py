"""Parts that combine with any method: robust aggregation, privacy and failing clients."""
