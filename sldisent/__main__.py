"""`python -m sldisent`."""

import sys

from sldisent.cli.main import main

sys.exit(main())
