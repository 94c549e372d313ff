"""Lists of sources: ``text`` decodes one, ``forms`` picks its parser, and ``reader`` makes sources of its entries.

``stored`` is the format that we write ourselves.
"""

from .reader import read_manifest

__all__ = ["read_manifest"]
