"""`acme report`: everything that a bug report needs, in one text."""
