"""The `eachturn` command. Nothing here is a public Python name."""
