import os
import subprocess
import sys

import softleap
from softleap import _native


def test_info_reports_the_forced_instruction_set():
    isa = _native.available_isas()[-1]
    command = [sys.executable, "-m", "softleap", "info"]
    printed = subprocess.check_output(command, env=os.environ | {"SOFTLEAP_ISA": isa}, text=True)
    lines = (line.split(":", 1) for line in printed.splitlines())
    report = {name: value.strip() for name, value in lines}
    assert report["softleap"] == softleap.__version__
    assert report["instruction set"].startswith(f"{isa} (of ")
    assert report["back end on cpu"] == "native"
