"""Patches the Python processes that a program under `resilient-infer run` starts."""

import os

# For PYTHONPATH. It holds nothing but `sitecustomize`, so that it hides no module of the program's.
FOLDER = os.path.join(os.path.dirname(os.path.abspath(__file__)), "path")
