"""Reading and writing the app's own tables. `interface.py` says what each kind of table must provide."""
