"""Reading a pickle without running any of its code."""
