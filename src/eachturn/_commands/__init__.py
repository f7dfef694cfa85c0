"""What changes a run: start, take a turn, pause, cancel, retry, settle and erase."""
