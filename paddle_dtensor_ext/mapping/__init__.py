"""`local_map` and its collectives, and the rule for their gradients, which static mode shares."""
