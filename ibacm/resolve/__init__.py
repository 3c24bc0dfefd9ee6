"""Destinations, endpoints and the SA client. Knows neither sockets nor pyverbs."""
