"""Decide which modules are held quantised, and how: from `quantize=`, or from what the checkpoint declares.

Only the layers' projections and experts are, and the head if nothing is lost. The decision comes before the
model is built, so memory is planned for what will really be held.
"""

import dataclasses
import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from graphcomp._errors import GraphcompError, GraphcompWarning
from graphcomp.custom_ops._quantized.formats import FORMATS, check_device, schemes_where
from graphcomp.models._architectures.config import ModelConfig
from graphcomp.models._architectures.quantized import Storage
from graphcomp.models._architectures.shard import Shard
from graphcomp.models._loading.layouts import Stored
from graphcomp.models._loading.places import Placement, places
from graphcomp.models._loading.tensors import Tensors
from graphcomp.models._loading.unpacking import column_order
from graphcomp.models._options import option

_AT_LOAD = [name for name, each in FORMATS.items() if each.at_load]


@dataclass(frozen=True, kw_only=True)
class WeightOptions:
    quantize: str | None = option(None, f"Quantise the weights as they load: {', '.join(_AT_LOAD)}.")
    group_size: int | None = option(
        None, "Input channels that share a weight scale: 128, 64 or 32. The default is the scheme's."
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

    @property
    def storage(self) -> Storage | None:
        scheme = self.quantize
        return Storage(scheme, self.group_size or FORMATS[scheme].group_sizes[0]) if scheme else None

    @property
    def is_lossless(self) -> bool:
        return self.quantize is not None and FORMATS[self.quantize].is_lossless

    def check_dtype(self, dtype: torch.dtype | None) -> None:
        if self.is_lossless and dtype == torch.float16:
            raise GraphcompError(
                f"quantize={self.quantize!r} holds bfloat16 weights, but the model is float16. "
                "Pass dtype='bfloat16', or leave out quantize."
            )

    @property
    def may_split(self) -> bool:
        """Whether a layer that the default groups do not divide gets smaller ones."""
        return self.quantize is not None and self.group_size is None and FORMATS[self.quantize].is_decoded

    def applied(self, config: ModelConfig, folder: Path | None, device: torch.device) -> ModelConfig:
        """`config` with its storage. There is no `folder` if the weights will be random."""
        if config.declaration:
            storage = _as_declared(config, Tensors(folder) if folder else None)
        elif self.storage:
            storage = dict.fromkeys(_packable(config) if self.is_lossless else _modules(config), self.storage)
        else:
            return config
        self.check(set(storage.values()), device, is_declared=config.declaration is not None)
        may_split = config.declaration is not None or self.may_split
        fitting = ((name, _fitted_to_ranks(config, name, each, may_split)) for name, each in storage.items())
        return dataclasses.replace(config, storage=tuple(fitting))

    def check(self, stored: Collection[Storage], device: torch.device, *, is_declared: bool) -> None:
        """Refuse what these options contradict, and what the device cannot run."""
        fits = (
            self.quantize == each.scheme and self.group_size in (None, each.group_size) for each in stored
        )
        if self.quantize and is_declared and not any(fits):
            names = sorted(
                {f"{scheme} in groups of {size}" if size else scheme for scheme, size, *_ in stored}
            )
            raise GraphcompError(
                f"This checkpoint is quantised already ({', '.join(names) or 'in part'}), and rounding it "
                f"again to {self.quantize} would add to its error. Leave out quantize and group_size."
            )
        for scheme in sorted({each.scheme for each in stored}, reverse=True):
            check_device(FORMATS[scheme], device)


def stored_at(config: ModelConfig, tensors: Tensors | None, place: Placement) -> Stored | None:
    """How the files hold a tensor, or `None` if it is floating.

    The files have the last word, as a target such as `Linear` also covers modules that the library skipped.
    """
    if config.declaration is None or len(place.shape) != 2 or (tensors and tensors.is_floating(place.name)):
        return None
    spelled = tensors.spelling(place.module) if tensors else place.module
    encoding = config.declaration.encoding(place.module, spelled)
    return encoding and Stored(place.module, place.shape, encoding)


def shared_storage(
    parts: Mapping[str, Stored | None], tensors: Tensors | None, *, are_experts: bool
) -> Storage | str | None:
    """How to hold modules that run as one product or, if they differ, the names of those that do."""
    found: dict[tuple[Storage | None, bytes], str] = {}
    for name, stored in parts.items():
        order = column_order(tensors, stored) if stored and tensors else None
        if order is not None and are_experts:
            raise GraphcompError(
                f"{name} has reordered input channels (desc_act, or actorder 'group'), which experts cannot "
                "have. Use a checkpoint without, or with static groups."
            )
        storage = stored and Storage(*stored.encoding[:2], reordered=order is not None)
        found[storage, b"" if order is None else order.numpy().tobytes()] = name
    return " and ".join(found.values()) if len(found) > 1 else next(iter(found))[0]


def warn_of_floating(causes: Sequence[str]) -> None:
    """Each cause names modules, and says why they cannot be held quantised."""
    if causes:
        warnings.warn(
            f"{causes[0]}, so they are held floating, which takes more memory and time "
            f"({len(causes)} such products in all).",
            GraphcompWarning,
            stacklevel=4,
        )


def fitted(storage: Storage, module: str, width: int, share: int, *, may_split: bool) -> Storage:
    """A group may straddle neither the end of a row nor the cut between two ranks.

    A checkpoint's groups can be split, each part with the same scale.
    """
    if storage.reordered and share != width:
        raise GraphcompError(
            f"{module} has reordered input channels (desc_act, or actorder 'group'), which cannot be cut "
            "between ranks. Leave out tensor_parallel, or use a checkpoint with static groups."
        )
    if not (size := storage.group_size) or share % size == 0:
        return storage
    sizes = (each for each in FORMATS[storage.scheme].group_sizes if each and each < size)
    smaller = next((each for each in sizes if share % each == 0), None)
    if smaller and may_split:
        return storage._replace(group_size=smaller)
    if smaller:
        fix = f"Pass group_size={smaller} (--group-size {smaller})"
    elif width % size == 0 or share != width:
        fix = "Use fewer ranks, or a scheme without groups"
    else:
        fix = f"Quantise the model as {schemes_where(lambda each: not each.group_sizes[0])}, without groups"
    channels = f"the {width}" if share == width else f"a rank's {share} of the {width}"
    raise GraphcompError(
        f"The group size of {storage.scheme}, {size}, does not divide {channels} input channels of {module}. "
        f"{fix}."
    )


def _modules(config: ModelConfig) -> list[str]:
    return [
        f"body.layers.{layer}.{name}"
        for layer in range(config.layers)
        for name in ("qkv", "output", *(["experts"] if config.mixture_of(layer) else ["gate_up", "down"]))
    ]


def _packable(config: ModelConfig) -> list[str]:
    """A tied head stays as it is: the embedding would keep its floating weight beside the packed one."""
    modules = _modules(config) + ["head.output"] * (not config.tied)
    odd = [name for name in modules if any(_width(part) % 64 for part in _places_of(config, name))]
    warn_of_floating([f"The weights of {name} have a shape that the kernels do not take" for name in odd])
    return [name for name in modules if name not in odd]


def _width(part: Placement) -> int:
    """The input channels that this rank holds."""
    return part.cut[1].stop - part.cut[1].start  # type: ignore[no-any-return]


def _places_of(config: ModelConfig, module: str) -> list[Placement]:
    weights = ("w13", "w2") if module.endswith("experts") else ("weight",)
    return [place for weight in weights for place in places(config, f"{module}.{weight}")]


def _as_declared(config: ModelConfig, tensors: Tensors | None) -> dict[str, Storage]:
    storage, mixed = {}, []
    for module in _modules(config):
        parts = _places_of(config, module)
        stored = {part.module: stored_at(config, tensors, part) for part in parts}
        shared = shared_storage(stored, tensors, are_experts=module.endswith("experts"))
        if isinstance(shared, str):
            mixed.append(f"{shared} are quantised differently, but run as one product")
        elif shared:
            storage[module] = shared._replace(static_input=_is_static(config, tensors, parts))
    warn_of_floating(mixed)
    return storage


def _is_static(config: ModelConfig, tensors: Tensors | None, parts: list[Placement]) -> bool:
    """Whether these are experts whose input scales the files hold. Loading then requires all of them."""
    if not (tensors and config.declaration and config.declaration.static_experts):
        return False
    return any(part.expert is not None and f"{part.module}.input_scale" in tensors for part in parts)


def _fitted_to_ranks(config: ModelConfig, module: str, storage: Storage, may_split: bool) -> Storage:
    if module.endswith("experts") and not storage.group_size:
        # `Experts` takes one group size for rows of two lengths, so a row's scale may have to be repeated.
        storage = storage._replace(group_size=FORMATS[storage.scheme].group_sizes[0])
    ranks = config.shard.ranks if config.shard else 1
    for rank in range(ranks):  # each rank checks every share, so that they all refuse or none does
        for part in _places_of(dataclasses.replace(config, shard=Shard(rank, ranks, "")), module):
            storage = fitted(storage, part.module, part.shape[1], _width(part), may_split=may_split)
    return storage
