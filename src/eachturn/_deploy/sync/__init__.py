"""What `eachturn sync` writes, and `eachturn check` compares with."""
