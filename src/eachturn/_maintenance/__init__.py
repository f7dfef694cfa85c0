"""What eachturn does unasked: the sweep, the scan for missed firings, and notices to the owner."""
