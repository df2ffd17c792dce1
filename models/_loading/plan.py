"""Load a transformers model's quantised weights, so that its floating form never has to fit.

transformers loads the model on the host, from tensors that are mapped and not yet read. In place of each
weight that we will hold quantised it gets a stand-in with no memory. Then those weights are made on the
device and filled, one tensor at a time.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from graphcomp._errors import GraphcompError
from graphcomp.custom_ops._quantized.weight import QuantizedWeight
from graphcomp.models._architectures.hf import quantized
from graphcomp.models._architectures.hf.quantized import Product
from graphcomp.models._architectures.quantized import Declaration, Storage
from graphcomp.models._loading.layouts import Stored
from graphcomp.models._loading.lossless import as_held, unpack_if_larger
from graphcomp.models._loading.quantization import WeightOptions, fitted, shared_storage, warn_of_floating
from graphcomp.models._loading.sources import Piece, Sources
from graphcomp.models._loading.tensors import Spec, Tensors, with_progress
from graphcomp.models._loading.unpacking import idle_bias, unpack

_HOST = torch.device("cpu")


class Plan:
    """Making one checks the files' headers against `shell`, which is the model on the meta device.

    There are no `tensors` if the weights will be random.
    """

    def __init__(
        self,
        shell: Any,
        tensors: Tensors | None,
        declaration: Declaration | None,
        options: WeightOptions,
        device: torch.device,
    ) -> None:
        self._shell, self._declaration, self._device = shell, declaration, device
        self._dtype = shell.dtype
        self._tensors: Any = tensors
        if tensors:
            self._sources = Sources(shell, tensors, declaration)
        self._held: list[tuple[Product, Storage]] = []
        self._pieces: dict[str, list[Piece]] = {}  # of the matrices that we fill from the files
        self._floating: dict[str, Stored] = {}  # quantised in the files, and floating in the model
        self._ours: set[str] = set()  # the tensors that transformers does not get

        causes = []
        for product in quantized.products(shell, with_head=options.is_lossless):
            pieces = {each.name: self._sources.pieces(each) for each in product.matrices} if tensors else {}
            storage = self._as_declared(product, pieces) if declaration else options.storage
            if storage and (product.obstacle or isinstance(storage, str)):
                causes.append(f"The weights of {product.path} {product.obstacle or storage}")
            elif isinstance(storage, Storage):
                may_split = declaration is not None or options.may_split
                for name, (*_, width), _ in product.matrices:
                    storage = fitted(storage, name, width, width, may_split=may_split)
                self._held.append((product, storage))
                self._pieces |= {name: found for name, found in pieces.items() if found}
        options.check({storage for _, storage in self._held}, device, is_declared=declaration is not None)
        if tensors:
            self._check_files(tensors)
        warn_of_floating(causes)

    def state_dict(self) -> dict[str, Tensor]:
        """What transformers is to load."""
        tensors, shell = self._tensors, self._shell
        state = {name: tensors.mapped(name) for name in tensors if name not in self._ours}
        for name, stored in self._floating.items():
            experts = range(stored.shape[0]) if len(stored.shape) == 3 else [None]
            floats = [unpack(tensors, stored, _HOST, each).floats(shell.dtype) for each in experts]
            state[name] = torch.stack(floats) if len(stored.shape) == 3 else floats[0]
        for target, sources in self._sources.by_parameter.items():
            if sources[0].name in self._floating and _is_transposed(shell, target):
                state[sources[0].name] = state[sources[0].name].mT.contiguous()
        for name in self._pieces:
            like = shell.get_parameter(name)
            state[name] = torch.zeros((), dtype=like.dtype, device=_HOST).expand(like.shape)
        return state

    def random_model(self) -> Any:
        """The shell, initialised on the device, without the weights that `quantize` will make."""
        for product, _ in self._held:
            for name, shape, _ in product.matrices:
                self._set(name, [0] * len(shape))
        self._shell.to_empty(device=self._device).init_weights()
        return self._shell

    def quantize(self, model: Any) -> None:
        generator = torch.Generator(self._device).manual_seed(0)
        dtype = self._dtype if self._tensors else torch.bfloat16  # random weights may be rounded
        for product, storage in with_progress(self._held, "Loading quantised weights"):
            for name, (*stack, n, k), is_transposed in product.matrices if self._tensors is None else ():
                floats = self._set(name, [*stack, k, n] if is_transposed else [*stack, n, k])
                floats.normal_(std=k**-0.5, generator=generator)
            made = quantized.replace(model, product, storage, self._device)
            for matrix, (weight, floats) in zip(product.matrices, made, strict=True):
                if matrix.name in self._pieces:
                    for piece in self._pieces[matrix.name]:
                        self._fill(weight, piece)
                elif product.is_experts:
                    for expert, each in enumerate(floats):
                        weight.quantize_(as_held(each, weight, dtype), 0, expert)
                else:
                    weight.quantize_(as_held(floats, weight, dtype))
            unpack_if_larger(model, product.path, self._dtype)
        quantized.finish(model.to(self._device), [product for product, _ in self._held])

    def _set(self, name: str, shape: list[int]) -> Tensor:
        """Replace a parameter of the shell by an uninitialised one."""
        path, _, end = name.rpartition(".")
        floats = torch.empty(shape, dtype=self._shell.get_parameter(name).dtype, device=self._device)
        setattr(self._shell.get_submodule(path), end, nn.Parameter(floats, requires_grad=False))
        return floats

    def _fill(self, weight: QuantizedWeight, piece: Piece) -> None:
        if piece.stored is None:
            floats = as_held(self._tensors.read(piece.name, piece.shape), weight, self._dtype)
            weight.quantize_(floats, piece.start, piece.expert)
        elif len(piece.shape) == 3:
            for expert in range(piece.shape[0]):
                unpack(self._tensors, piece.stored, self._device, expert).fill(weight, 0, expert)
        else:
            unpack(self._tensors, piece.stored, self._device).fill(weight, piece.start, piece.expert)

    def _as_declared(self, product: Product, pieces: dict[str, Any]) -> Storage | str | None:
        """How to hold a product, or why its quantised weights cannot stay so."""
        if self._tensors is None:
            name = f"{product.path}.0.down_proj" if product.is_experts else product.path
            encoding = self._declaration and self._declaration.encoding(name, name)
            return Storage(*encoding[:2]) if encoding else None
        if not all(pieces.values()):
            sources = (each for name in pieces for each in self._sources.by_parameter.get(name, ()))
            return "are rearranged as they load" if any(each.stored for each in sources) else None
        parts = {piece.name: piece.stored for found in pieces.values() for piece in found}
        shared = shared_storage(parts, self._tensors, are_experts=product.is_experts)
        return f"are quantised differently ({shared})" if isinstance(shared, str) else shared

    def _check_files(self, tensors: Tensors) -> None:
        """Every tensor of a quantised module must be as declared, and none may be left over."""
        for target, sources in self._sources.by_parameter.items():
            for name, stored, converter, _ in sources if target not in self._pieces else ():
                if stored and not converter:  # so the model knows its shape
                    like = self._shell.get_parameter(target)
                    stored = stored._replace(
                        shape=(like.mT if _is_transposed(self._shell, target) else like).shape
                    )
                if stored:
                    self._floating[name] = stored

        pieces = [piece for found in self._pieces.values() for piece in found]
        specs = [Spec(piece.name, piece.shape) for piece in pieces if piece.stored is None]
        for stored in (*filter(None, (piece.stored for piece in pieces)), *self._floating.values()):
            specs += stored.specs(tensors).values()
            if f"{stored.module}.bias" in self._sources.unused:
                specs += idle_bias(tensors, stored)
        for spec in specs:
            tensors.check(*spec)
        self._ours = {spec.name for spec in specs}

        # A tensor beside a weight, such as a scale, changes what the weight means.
        owners = {
            each.name.rpartition(".")[0] for found in self._sources.by_parameter.values() for each in found
        }
        for key in self._sources.unused if self._declaration else ():
            owner, _, end = key.rpartition(".")
            if key.endswith((".act.scales", ".gelu_impl.scales")):
                raise GraphcompError(
                    f"{tensors.source(key)} scales an activation, as AWQ does where an MLP has no gate, and "
                    "that is not supported. Use a GPTQ or compressed-tensors checkpoint of this model."
                )
            if key not in self._ours and owner in owners and end not in ("inv_freq", "masked_bias"):
                raise tensors.unexpected(key)


def _is_transposed(shell: Any, parameter: str) -> bool:
    """Quantisers store every weight as `[..., N, K]`."""
    owner = shell.get_submodule(parameter.rpartition(".")[0])
    return isinstance(owner, Conv1D) or getattr(owner, "is_transposed", False)
