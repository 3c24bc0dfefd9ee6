"""The `acme` command line. Its interface is the program; these modules are internal."""
