"""Everything that a port asks of the subnet administrator (SA)."""
