"""The built-in networks, and what the engine needs to know about any network."""
