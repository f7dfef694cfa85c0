"""Jobs with no effects, so that what is measured is the framework."""
