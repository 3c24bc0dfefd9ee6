"""Polling many daemons at once."""
