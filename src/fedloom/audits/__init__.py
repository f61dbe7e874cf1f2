"""What a run's models and messages reveal. Each attack has a control that it must break."""
