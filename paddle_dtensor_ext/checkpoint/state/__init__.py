"""A state as flat entries: the walk, and a handler for each sort of object that it may hold."""
