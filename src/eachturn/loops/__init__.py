"""Running a handler: the turn, its steps and their rows."""
