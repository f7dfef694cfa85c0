"""What people read: runs, failed rows, effects and what to do next."""
