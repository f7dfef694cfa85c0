"""`make demo`: the sample jobs on an emulated stack, through the Lambda entry point."""
