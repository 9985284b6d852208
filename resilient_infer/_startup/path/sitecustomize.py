"""Python runs this as it starts, since `resilient-infer run` puts its folder on PYTHONPATH.

That reaches every Python that the program starts, so this file keeps to what even Python 2 can read.
"""

import os
import sys

_folder = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [each for each in sys.path if os.path.abspath(each) != _folder]

if sys.version_info >= (3, 7):  # noqa: UP036
    from importlib.machinery import SourceFileLoader

    # By its path, since an import would bring the whole package, which may not even be installed here.
    _hook = type(sys)("_resilient_infer_hook")
    SourceFileLoader(_hook.__name__, os.path.join(os.path.dirname(_folder), "hook.py")).exec_module(_hook)
    _hook.patch_when_needed()

# The `sitecustomize` that this one was hiding takes its place. If there is none, Python expects the ImportError.
_this = sys.modules.pop(__name__)  # Python 2 empties a module that nothing refers to
__import__(__name__)
