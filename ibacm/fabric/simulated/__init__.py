"""A made-up subnet inside this process, with an SA that speaks real MADs."""
