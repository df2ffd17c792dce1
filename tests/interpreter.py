"""Triton's interpreter, mended and made quicker, so that kernels can be tested with no GPU."""

import dataclasses
import os


def use_interpreter():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported
    from triton.runtime import interpreter

    mend(interpreter)
    patch_once_a_launch(interpreter)
    # It does all 32-bit arithmetic again in 64 bits, for an assertion that only `debug` would make.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)


def mend(interpreter):
    patch_tensor, splat = interpreter._patch_lang_tensor, interpreter.InterpreterBuilder.create_splat

    def create_splat(self, result_type, scalar):
        """A comparison keeps its operands' type, so it spreads as integers. Triton 3.9 refuses that mask."""
        if scalar.data.dtype == bool:
            scalar = interpreter.TensorHandle(scalar.data, interpreter.tl.int1)
        return splat(self, result_type, scalar)

    def patch(tensor, scope):
        """Triton 3.6 calls int() on a one-element array in `range(bound)`, which NumPy 2.4 refuses."""
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor, interpreter.InterpreterBuilder.create_splat = patch, create_splat


def patch_once_a_launch(interpreter):
    """Each call of a device function patches all of `triton.language` again, which takes milliseconds."""
    patch_language, launch, scopes = interpreter._patch_lang, interpreter.GridExecutor.__call__, {}

    def patch_for_module(function):
        module = id(function.__globals__)
        if module not in scopes:
            scopes[module] = patch_language(function)
        return scopes[module]

    def launch_afresh(*args, **kwargs):
        try:
            return launch(*args, **kwargs)
        finally:
            scopes.clear()

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_for_module, launch_afresh
