"""A group of fake engines around the real ordering code, in one thread and on a seeded schedule."""
