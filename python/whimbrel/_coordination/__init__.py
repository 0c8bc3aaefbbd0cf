"""What clients and tasks share through the scheduler: locks, queues, variables, datasets and events."""
