"""The name under which transfers import ``StagedFile``."""

from .staging import StagedFile

CountedFile = StagedFile
