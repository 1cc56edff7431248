"""What ``import softleap`` adds to ``import torch``, in a new interpreter."""

import subprocess
import sys


def importer(module):
    return lambda: subprocess.run([sys.executable, "-c", f"import {module}"], check=True)


def test_import(versus):
    versus("import softleap", "import torch", importer("softleap"), importer("torch"))
