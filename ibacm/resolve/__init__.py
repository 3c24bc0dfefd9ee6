"""All handling of requests: lookups, route queries, prefetch and audit."""
