"""Paddle's ordinary operators on the distributed values of a program, routed as the program is built."""
