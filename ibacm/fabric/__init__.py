"""Moves datagrams and port events. Knows nothing of paths."""
