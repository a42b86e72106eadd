"""One module or folder for each checkpoint format. `storage/opening.py` chooses among them."""
