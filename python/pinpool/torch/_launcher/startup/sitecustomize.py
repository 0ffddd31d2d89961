"""The launcher puts this folder on PYTHONPATH, so that Python runs this before any script.

The Pythons that the script starts inherit that, so this file must run in every version, even 2.7.
"""

import os
import sys

_FOLDER = os.path.dirname(__file__)

if sys.version_info >= (3, 10):  # noqa: UP036
    _path = os.path.join(os.path.dirname(_FOLDER), "on_start.py")
    with open(_path, "rb") as _file:
        _code = compile(_file.read(), _path, "exec")
    exec(_code, {"__name__": "pinpool_on_start", "__file__": _path})

# Then the one that this hides. If there is none, the import that runs this requires one.
sys.path[:] = [folder for folder in sys.path if folder != _FOLDER]
_ours = sys.modules.pop(__name__)
try:
    __import__(__name__)
except ImportError as _error:
    if not str(_error).rstrip("'").endswith(__name__):
        raise
finally:
    sys.modules.setdefault(__name__, _ours)
