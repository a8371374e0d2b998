"""Makes `python -m gradwire` the same as the `gradwire` command."""

import sys

from gradwire import _programs
from gradwire.errors import Error

try:
    _programs.execute("gradwire", sys.argv[1:])
except Error as error:
    sys.exit(f"gradwire: {error}")
