"""One turn of a run: its loops, threads, deadlines, checkpoints and journal."""
