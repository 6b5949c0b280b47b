"""What the harness adds to a worker: it tells of its forwards, and takes calls from scenarios."""
