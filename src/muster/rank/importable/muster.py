"""Make `import muster` work in a Python that does not have Muster installed.

Putting the real package's parent folder on `sys.path` would also expose every other package in that folder.
"""

import importlib.util
import os
import sys

_folder = os.path.abspath(os.path.join(__file__, "..", "..", ".."))
_spec = importlib.util.spec_from_file_location(__name__, os.path.join(_folder, "__init__.py"))
sys.modules[__name__] = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(sys.modules[__name__])
