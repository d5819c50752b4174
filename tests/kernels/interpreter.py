"""Spares Triton's interpreter half of its time, in work whose results it drops or already has."""

import dataclasses
import functools

import pytest


def hasten(monkeypatch):
    interpreter = pytest.importorskip("triton.runtime.interpreter")
    builder, patch, launch = interpreter.interpreter_builder, interpreter._patch_lang, interpreter.GridExecutor.__call__
    # It computes every sum again in 64 bits, for an assertion that only its debug mode makes.
    monkeypatch.setattr(
        builder, "options", dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)
    )
    patched, np_dtype = set(), interpreter._get_np_dtype  # the modules whose language a launch has replaced

    def patch_once(function):
        if function.__module__ in patched:
            return None
        patched.add(function.__module__)
        return patch(function)

    def launch_afresh(*arguments, **named):
        patched.clear()
        return launch(*arguments, **named)

    of_name = functools.cache(lambda name: np_dtype(interpreter.tl.dtype(name)))
    monkeypatch.setattr(interpreter, "_patch_lang", patch_once)
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch_afresh)
    monkeypatch.setattr(
        interpreter, "_get_np_dtype", lambda kind: np_dtype(kind) if kind.scalar.is_ptr() else of_name(kind.scalar.name)
    )
