"""Putting a batch where it belongs, in the trainer."""
