"""All that depends on the Paddle build: versions, the native module, memory, and the table of hooks."""
