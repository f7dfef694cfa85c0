"""The parts of `eachturn check`."""
