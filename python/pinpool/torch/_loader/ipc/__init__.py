"""What passes between the trainer and its workers."""
