"""The one handler that every job of the proof runs."""
