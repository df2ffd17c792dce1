"""Run a script as two gloo ranks on the loopback interface."""

import json
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
ENVIRONMENT = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "PYTHONPATH": str(ROOT)}


def run_two(script, *arguments):
    """The JSON that each rank prints last, and their exit codes. The script takes its rank last."""
    command = [sys.executable, Path(__file__).with_name(script), *arguments]
    ranks = [
        subprocess.Popen([*command, rank], env=os.environ | ENVIRONMENT, stdout=subprocess.PIPE, text=True)
        for rank in "01"
    ]
    try:
        printed = [json.loads(rank.communicate(timeout=600)[0].splitlines()[-1]) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    return printed, [rank.returncode for rank in ranks]
