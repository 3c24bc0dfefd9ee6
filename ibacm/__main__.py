"""`python -m ibacm` is the `ibacm` program."""

import sys

from .cli import main

sys.exit(main())
