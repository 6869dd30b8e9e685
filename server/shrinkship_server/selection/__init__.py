"""Which variant each device is offered, and why."""
