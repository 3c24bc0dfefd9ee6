"""Hosts and destinations as users write them: node sets, host files and operands."""
