"""Resolve InfiniBand paths through an ibacm daemon."""
