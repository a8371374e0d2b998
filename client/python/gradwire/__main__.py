"""Makes `python -m gradwire` the same as the `gradwire` command."""

import os
import sys

from gradwire import _programs
from gradwire.errors import Error

try:
    command = _programs.command("gradwire")
except Error as error:
    sys.exit(f"gradwire: {error}")
os.execv(command[0], command + sys.argv[1:])
