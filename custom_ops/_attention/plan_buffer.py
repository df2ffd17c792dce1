"""The device's copy of a batch's plan, at the fixed address that graphs read."""

from array import array

import torch

from graphcomp._codegen.driver import Upload
from graphcomp._codegen.launch import has_kernels
from graphcomp._torch import core

# CUDA takes its own copy of up to 64 KiB of pageable memory, and returns without waiting for the device.
_STAGED_WORDS = 2**14


class PlanBuffer:
    def __init__(self, capacity: int, device: torch.device) -> None:
        self.capacity = max(capacity, _STAGED_WORDS)
        with torch.inference_mode(False):  # an inference tensor could not be written outside that mode
            self.words = torch.zeros(self.capacity, dtype=torch.int32, device=device)
        self._gpu, self._staging = self.words.get_device(), memoryview(array("i", [0]) * _STAGED_WORDS)
        # Through torch, a small copy costs the host twice as much.
        self._upload = Upload(self._staging, self.words) if has_kernels(device) else None

    def upload(self, words: "array[int]") -> None:
        """One transfer on the current stream, which never waits for the device."""
        count = len(words)
        if self._upload and count <= _STAGED_WORDS:
            self._staging[:count] = words
            self._upload.start(core.raw_stream(self._gpu), count * words.itemsize)
        else:
            # Torch's pinned allocator reuses this memory only after the copy has read it.
            source = torch.tensor(words, dtype=torch.int32, device="cpu", pin_memory=self.words.is_cuda)
            self.words[:count].copy_(source, non_blocking=True)
