"""Finds the programs `gradwire-server` and `gradwire`."""

import shutil

from gradwire.errors import Error


def command(name: str) -> list[str]:
    """Returns the start of an argument list that runs the program `name` as one process."""
    found = shutil.which(name)
    if found is None:
        raise Error(
            f"{name} is not installed: this is the portable client. For the package that has "
            "everything, run `pip install .` at the top of Gradwire's checkout"
        )
    return [found]
