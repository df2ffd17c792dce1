"""A request's sampling settings, and the checkpoint's defaults for them."""

import dataclasses
from pathlib import Path

from graphcomp._errors import GraphcompError
from graphcomp.models._engine.settings import Settings, number
from graphcomp.models._loading.fields import Fields
from graphcomp.models._options import whole
from graphcomp.models._server.fields import Json, RequestFields, listed

_MAX_BIASES = 2**16
# These have the same name and meaning in `Settings`.
_SAME = ("temperature", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty", "ignore_eos")


def checkpoint_defaults(folder: Path) -> Json:
    """What generation_config.json says of the settings for which OpenAI's API has no default."""
    if not (path := folder / "generation_config.json").exists():
        return {}
    config = Fields.read(path)
    defaults = {
        name: value for name in ("top_k", "min_p", "repetition_penalty") if (value := config.get(name))
    }
    try:
        take(RequestFields({}, path.name), defaults | {"max_new_tokens": 1})
    except GraphcompError as error:
        raise GraphcompError(f"{path}: {error}") from None
    return defaults


def take(fields: RequestFields, defaults: Json) -> Settings:
    """`defaults` are keywords of `Settings.parse`, with `max_new_tokens`, which may be 0."""
    given = defaults | {name: value for name in _SAME if (value := fields.take(name)) is not None}
    most, least = given.pop("max_new_tokens"), fields.spelling("min_tokens", "min_new_tokens")
    top_k, top_p = fields.take("top_k", given.pop("top_k", None)), fields.take("top_p", 1.0)
    if top_p == 0:  # only the likeliest token is left
        top_k, top_p = 1, 1.0
    seed, stop, stop_ids = fields.take("seed"), fields.take("stop", []), fields.take("stop_token_ids", [])
    settings = Settings.parse(
        max_new_tokens=most or 1,
        min_new_tokens=whole(least, fields.take(least, 0), 0, most),
        top_k=None if top_k in (-1, 0) else top_k,
        top_p=top_p,
        logit_bias=_biases(fields.take("logit_bias", {})) or None,
        seed=None if seed is None else whole("seed", seed, -(2**63), 2**63 - 1) % 2**63,
        stop=listed("stop", stop, str) + listed("stop_token_ids", stop_ids, int),
        **given,
    )
    return settings if most else dataclasses.replace(settings, max_new_tokens=0)


def _biases(given: object) -> dict[int, float]:
    if not isinstance(given, dict) or not all(key.isdecimal() and len(key) < 11 for key in given):
        raise GraphcompError(f"logit_bias must map token ids to numbers, got {given!r:.60}.")
    whole("The number of tokens in logit_bias", len(given), 0, _MAX_BIASES)
    return {int(key): number("A value of logit_bias", bias, -100, 100) for key, bias in given.items()}
