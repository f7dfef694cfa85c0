"""Reading and writing the app's own tables."""
