"""`ibacm --install-files`: the units, man pages and samples, for an installation by pip."""
