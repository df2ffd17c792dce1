"""Decide which modules are held quantised, and how: from `quantize=`, or from what the checkpoint declares.

Only the layers' projections and experts are. The decision comes before the model is built, so memory is
planned for what will really be held.
"""

import dataclasses
import warnings
from dataclasses import dataclass
from pathlib import Path

import torch

from graphcomp._errors import GraphcompError, GraphcompWarning
from graphcomp.custom_ops._quantized.formats import FORMATS, check_device, schemes_where
from graphcomp.models._architectures.config import ModelConfig
from graphcomp.models._architectures.quantized import Encoding, Storage
from graphcomp.models._architectures.shard import Shard
from graphcomp.models._loading.places import Placement, places
from graphcomp.models._loading.tensors import Tensors
from graphcomp.models._options import option

_AT_LOAD = [name for name, each in FORMATS.items() if each.at_load]
_LEAST_GROUP = 64


@dataclass(frozen=True, kw_only=True)
class WeightOptions:
    quantize: str | None = option(None, f"Quantise the weights as they load: {', '.join(_AT_LOAD)}.")
    group_size: int | None = option(
        None, "Input channels that share a weight scale: 128 or 64. Default: 128 at 4 bits, else a row."
    )

    def __post_init__(self) -> None:
        if self.quantize is not None and self.quantize not in _AT_LOAD:
            raise GraphcompError(f"quantize must be one of {', '.join(_AT_LOAD)}, got {self.quantize!r}.")
        if self.group_size is None:
            return
        sizes = [size for size in FORMATS[self.quantize].group_sizes if size] if self.quantize else []
        if not sizes:
            grouped = schemes_where(lambda each: each.at_load and any(each.group_sizes))
            raise GraphcompError(f"group_size needs quantize to be {grouped}, got {self.quantize!r}.")
        if type(self.group_size) is not int or self.group_size not in sizes:
            raise GraphcompError(
                f"group_size must be {' or '.join(map(str, sizes))}, got {self.group_size!r}."
            )

    def applied(self, config: ModelConfig, folder: Path | None, device: torch.device) -> ModelConfig:
        """`config` with its storage. There is no `folder` if the weights will be random."""
        if config.declaration:
            storage = _as_declared(config, Tensors(folder) if folder else None)
            self._check_agreement(set(storage.values()))
        elif self.quantize:
            chosen = Storage(self.quantize, self.group_size or FORMATS[self.quantize].group_sizes[0])
            storage = dict.fromkeys(_modules(config), chosen)
        else:
            return config
        for scheme in sorted({each.scheme for each in storage.values()}, reverse=True):
            check_device(FORMATS[scheme], device)
        fitted = ((module, _fitted(config, module, each)) for module, each in storage.items())
        return dataclasses.replace(config, storage=tuple(fitted))

    def _check_agreement(self, stored: set[Storage]) -> None:
        fits = (
            self.quantize == each.scheme and self.group_size in (None, each.group_size) for each in stored
        )
        if self.quantize and not any(fits):
            names = sorted(
                {f"{scheme} in groups of {size}" if size else scheme for scheme, size, _ in stored}
            )
            raise GraphcompError(
                f"This checkpoint is quantised already ({', '.join(names) or 'in part'}), and rounding it "
                f"again to {self.quantize} would add to its error. Leave out quantize and group_size."
            )


def encoding_of(config: ModelConfig, tensors: Tensors | None, place: Placement) -> Encoding | None:
    """How the files hold a tensor, or `None` if it is floating.

    The files have the last word, as a target such as `Linear` also covers modules that the library skipped.
    """
    if config.declaration is None or len(place.shape) != 2 or (tensors and tensors.is_floating(place.name)):
        return None
    spelled = tensors.spelling(place.module) if tensors else place.module
    return config.declaration.encoding(place.module, spelled)


def _modules(config: ModelConfig) -> list[str]:
    return [
        f"body.layers.{layer}.{name}"
        for layer in range(config.layers)
        for name in ("qkv", "output", *(["experts"] if config.mixture_of(layer) else ["gate_up", "down"]))
    ]


def _places_of(config: ModelConfig, module: str) -> list[Placement]:
    weights = ("w13", "w2") if module.endswith("experts") else ("weight",)
    return [place for weight in weights for place in places(config, f"{module}.{weight}")]


def _as_declared(config: ModelConfig, tensors: Tensors | None) -> dict[str, Storage]:
    storage, mixed = {}, []
    for module in _modules(config):
        parts = _places_of(config, module)
        encodings = {part.module: encoding_of(config, tensors, part) for part in parts}
        found = {each and Storage(each.scheme, each.group_size): name for name, each in encodings.items()}
        if len(found) > 1:
            mixed.append(" and ".join(found.values()))
        elif only := next(iter(found)):
            storage[module] = only._replace(static_input=_is_static(config, tensors, parts))
    if mixed:
        warnings.warn(
            f"{mixed[0]} are quantised differently, but run as one product, so they are held floating "
            f"({len(mixed)} such products in all). To save their memory, quantise them alike.",
            GraphcompWarning,
            stacklevel=4,
        )
    return storage


def _is_static(config: ModelConfig, tensors: Tensors | None, parts: list[Placement]) -> bool:
    """Whether these are experts whose input scales the files hold. Loading then requires all of them."""
    if not (tensors and config.declaration and config.declaration.static_experts):
        return False
    return any(part.expert is not None and f"{part.module}.input_scale" in tensors for part in parts)


def _fitted(config: ModelConfig, module: str, storage: Storage) -> Storage:
    """A group may straddle neither the end of a row nor the cut between two ranks."""
    if not (size := storage.group_size):
        return storage
    ranks = config.shard.ranks if config.shard else 1
    for rank in range(ranks):  # each rank checks every share, so that they all refuse or none does
        for part in _places_of(dataclasses.replace(config, shard=Shard(rank, ranks, "")), module):
            width, share = part.shape[1], part.cut[1].stop - part.cut[1].start
            # A checkpoint's groups can be halved, each half with the same scale. FP8 blocks may be ragged.
            can_halve = FORMATS[storage.scheme].numbers == "e4m3" or width % size == 0
            if config.declaration and share % size and can_halve:
                size = _LEAST_GROUP
            if share % size:
                raise _misfit(config, storage, part, share)
    return storage._replace(group_size=size)


def _misfit(config: ModelConfig, storage: Storage, part: Placement, share: int) -> GraphcompError:
    width, is_divided = part.shape[1], part.shape[1] % (storage.group_size or 1) == 0
    if not config.declaration and share % _LEAST_GROUP == 0:
        fix = f"Pass group_size={_LEAST_GROUP} (--group-size {_LEAST_GROUP})"
    elif is_divided:
        fix = "Use fewer ranks, or a scheme without groups"
    else:
        fix = f"Quantise the model as {schemes_where(lambda each: None in each.group_sizes)}, without groups"
    channels = f"a rank's {share} of the {width}" if is_divided else f"the {width}"
    return GraphcompError(
        f"The group size of {storage.scheme}, {storage.group_size}, does not divide {channels} input "
        f"channels of {part.module}. {fix}."
    )
