"""A report as text."""

import importlib
import random

# rich draws a random number when it is imported, which would change a seeded program's results.
_state = random.getstate()
importlib.import_module("rich.style")
random.setstate(_state)
