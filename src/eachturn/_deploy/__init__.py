"""Reading, checking and writing SAM templates."""
