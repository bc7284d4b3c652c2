"""Triton's interpreter spends most of its time on work that these tests do not need."""

import dataclasses

from triton.runtime import interpreter


def speed_up():
    """It works out whether each sum overflows, and then drops the answer. And it patches the language again
    for each call of a kernel's helper, though the launch has done so."""
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    patch, launch = interpreter._patch_lang, interpreter.GridExecutor.__call__
    patched = set()

    def patch_once(function):
        # Triton's own helpers see the language under another name than ours do.
        if (key := "tl" in function.__globals__) in patched:
            return None
        patched.add(key)
        return patch(function)

    def launch_afresh(*arguments, **options):
        patched.clear()
        return launch(*arguments, **options)

    interpreter._patch_lang = patch_once
    interpreter.GridExecutor.__call__ = launch_afresh
