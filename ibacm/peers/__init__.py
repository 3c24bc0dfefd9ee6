"""The multicast address protocol that daemons speak to each other."""
