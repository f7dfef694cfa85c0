"""What the function does for each event."""
