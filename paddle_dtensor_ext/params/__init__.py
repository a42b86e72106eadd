"""Parameters, lazy parameters, and the optimizers that hold them."""
