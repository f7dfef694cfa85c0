"""Reading, checking and writing SAM templates. The function never imports this package."""
