"""Running collectives: plans, operations, waiting and progress."""
