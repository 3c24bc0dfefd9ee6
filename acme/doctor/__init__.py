"""`acme doctor`."""
