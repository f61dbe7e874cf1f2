"""Data sets: reading them, storing them once, and the task that their labels define."""
