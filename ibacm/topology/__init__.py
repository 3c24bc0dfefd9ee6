"""Devices, ports and endpoints: their lifetimes and wiring."""
