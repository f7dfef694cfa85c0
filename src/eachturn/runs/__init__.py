"""The run record: what it holds, how it may change, and how it is stored."""
