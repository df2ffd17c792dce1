"""Generated Python source, with the objects that it refers to. Pieces are stored and run in this form."""

import hashlib
import linecache
import re
import types
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import fx

Function = Callable[[list[Any]], Any]


@dataclass(frozen=True)
class Code:
    source: str  # defines `call(args)`, which may empty its list
    names: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, module: fx.GraphModule) -> "Code":
        """Code that runs a graph op by op."""
        python = module.graph.python_code("self")
        used = set(re.findall(r"\w+", python.src))
        scope = {name: value for name, value in python.globals.items() if name in used}
        modules = {name: value for name, value in scope.items() if isinstance(value, types.ModuleType)}
        names = {name: value for name, value in scope.items() if name not in modules}
        targets = {str(node.target).partition(".")[0] for node in module.graph.nodes if node.op == "get_attr"}
        names["self"] = types.SimpleNamespace(**{name: getattr(module, name) for name in sorted(targets)})
        imports = "".join(f"import {value.__name__} as {name}\n" for name, value in modules.items())
        return cls(f"{imports}{python.src}\n\ndef call(args):\n    return forward(self, *args)\n", names)

    def load(self) -> Function:
        # With its lines in the cache, a traceback through generated code shows them.
        name = f"<graphcomp piece {hashlib.sha256(self.source.encode()).hexdigest()[:8]}>"
        linecache.cache[name] = (len(self.source), None, self.source.splitlines(keepends=True), name)
        scope = {"__name__": name, **self.names}
        exec(compile(self.source, name, "exec", dont_inherit=True), scope)
        return scope["call"]  # type: ignore[return-value]
