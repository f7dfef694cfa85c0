"""Jobs that do next to nothing of their own, so that what is measured is the framework."""
