"""The options, address and preload files."""
