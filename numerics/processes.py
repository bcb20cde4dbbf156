"""The cost of a whole Python process."""

import subprocess
import sys
from typing import NamedTuple

# A child's peak starts at its parent's size, so a small process stands between it and the test.
_MEASURE = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(usage.ru_utime + usage.ru_stime, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024))
"""


class Cost(NamedTuple):
    cpu_seconds: float
    peak_bytes: float


def cost_of(*arguments):
    """Run `python ARGUMENTS...`."""
    command = [sys.executable, "-c", _MEASURE, sys.executable, *map(str, arguments)]
    return Cost(*map(float, subprocess.check_output(command).split()))
