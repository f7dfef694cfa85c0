"""One module for each way to do the work. Each is run as a process of its own."""
