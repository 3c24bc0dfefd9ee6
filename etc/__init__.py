"""The files that `ibacm --install-files` puts in place. They install as the package `ibacm.etc`."""
