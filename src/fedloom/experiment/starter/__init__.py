"""What `fedloom init` does."""
