"""What a client sees of running tasks: their output, their stacks and their profile."""
