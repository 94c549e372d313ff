"""The few settings that one part uses, taken from the many keywords of a public function."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar, Self


class Keywords:
    """For a dataclass whose fields are named as the keywords are, and which checks them in ``__post_init__``."""

    __slots__ = ()
    __dataclass_fields__: ClassVar[dict[str, Any]]

    @classmethod
    def pick(cls, keywords: Mapping[str, Any], **fixed: Any) -> Self:
        return cls(**{name: keywords[name] for name in cls.__dataclass_fields__ if name in keywords} | fixed)
