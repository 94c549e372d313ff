"""Drop-in modules: ``compat.ray`` for Ray's retry helpers, ``compat.streaming`` for MosaicML Streaming's utilities."""
