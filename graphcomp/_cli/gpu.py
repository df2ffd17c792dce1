"""Tell the user when a command is about to pass over an NVIDIA GPU that torch cannot use."""

import glob
import os
import subprocess

import torch


def why_unusable() -> str | None:
    """What keeps torch from this machine's GPU. `None` if nothing does, or there is none, or it is hidden."""
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if is_hidden or torch.cuda.is_available() or not _is_installed():
        return None
    if torch.version.cuda is None:
        return f"torch {torch.__version__} was built without CUDA. Install a CUDA build."
    try:
        torch.cuda.init()
    except RuntimeError as error:
        reason = str(error).strip().partition("\n")[0]
        return f"torch {torch.__version__} needs a driver for CUDA {torch.version.cuda}, and says: {reason}"
    return None


def _is_installed() -> bool:
    # nvidia-smi fails when the driver is broken, and WSL has no device files.
    if glob.glob("/dev/nvidia[0-9]*"):
        return True
    try:
        return b"GPU " in subprocess.check_output(["nvidia-smi", "-L"], stderr=subprocess.DEVNULL, timeout=10)
    except (OSError, subprocess.SubprocessError):
        return False
