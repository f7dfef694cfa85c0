"""One job for each kind of loop."""
