"""Import an optional dependency, or say which extra installs it."""

import importlib
from types import ModuleType

from graphcomp._errors import GraphcompError


def require(module: str, extra: str = "hf") -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise GraphcompError(
            f"This needs {module}, which cannot be imported ({error}). Run: pip install 'graphcomp[{extra}]'"
        ) from None
