"""Send a batch's integers (lengths, block tables) to the device, at an address that CUDA graphs can keep."""

from array import array
from collections.abc import Sequence

import torch

from graphcomp._codegen.driver import Upload
from graphcomp._codegen.launch import has_kernels
from graphcomp._errors import GraphcompError
from graphcomp._torch import core

# CUDA takes its own copy of up to 64 KiB of pageable memory, and returns without waiting for the device.
_STAGED = 2**14


class PlanBuffer:
    """`tensor` moves only when it has to grow. So a graph key that holds `capacity` names its address."""

    def __init__(self, device: torch.device, capacity: int = 0) -> None:
        self._device, self._pending = device, array("i")
        self._staging = memoryview(array("i", [0]) * _STAGED)
        self._allocate(max(capacity, _STAGED))

    def set(self, numbers: Sequence[int]) -> None:
        """Make room for `numbers`, and keep them for `upload`."""
        self._pending = array("i", numbers)
        if len(numbers) > self.capacity:
            self._allocate(2 * len(numbers))

    def upload(self) -> None:
        """One transfer on the current stream, which never waits for the device."""
        numbers, count = self._pending, len(self._pending)
        if self._upload and count <= _STAGED:
            self._staging[:count] = numbers
            self._upload.start(core.raw_stream(self._gpu), count * numbers.itemsize)
        else:
            # Torch's pinned allocator reuses this memory only after the copy has read it.
            source = torch.tensor(numbers, dtype=torch.int32, device="cpu", pin_memory=self.tensor.is_cuda)
            self.tensor[:count].copy_(source, non_blocking=True)

    def _allocate(self, capacity: int) -> None:
        with torch.inference_mode(False):  # an inference tensor could not be written outside that mode
            self.tensor = torch.zeros(capacity, dtype=torch.int32, device=self._device)
        self.capacity, self._gpu = capacity, self.tensor.get_device()
        # Through torch, a small copy costs the host twice as much.
        self._upload = Upload(self._staging, self.tensor) if has_kernels(self._device) else None


def refuse_capture(device: torch.device) -> None:
    """A captured upload would replay whatever the host's memory holds by then."""
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise GraphcompError(
            "Attention cannot take a new batch while a CUDA graph is being captured. "
            "Let graphcomp.compile do the capturing."
        )
