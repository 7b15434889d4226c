"""Spares Triton's interpreter work that changes no result, and that takes most of its time."""

from dataclasses import replace


def hasten_interpreter(monkeypatch):
    from triton.runtime import interpreter

    # Its checks for overflow are computed, and then dropped unless TRITON_DEBUG is set.
    builder = interpreter.interpreter_builder
    monkeypatch.setattr(builder, "options", replace(builder.options, sanitize_overflow=builder.options.debug))

    # It patches the language at every call of a device function, though the patches last until the launch ends.
    patched, patch, launch = set(), interpreter._patch_lang, interpreter.GridExecutor.__call__

    def patch_once(function):
        names = "tl" in function.__globals__, "core" in function.__globals__
        if names in patched:
            return None
        patched.add(names)
        return patch(function)

    def launch_afresh(*arguments, **options):
        patched.clear()
        return launch(*arguments, **options)

    monkeypatch.setattr(interpreter, "_patch_lang", patch_once)
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch_afresh)
