"""Jobs drawn from a seed, which must end the same whatever faults their run meets."""
