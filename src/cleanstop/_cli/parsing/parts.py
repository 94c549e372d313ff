"""A command's flags, as the parts of a transfer take them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..._transfer.settings import Choice, Placement, SessionSettings, Steps


class Parts:
    """Making one checks the keywords, as a call of the library would."""

    def __init__(self, keywords: Mapping[str, Any]) -> None:
        self.session = SessionSettings.pick(keywords)
        self.choice = Choice.pick(keywords)
        self.steps = Steps.pick(keywords)
        self.placement = Placement.pick(keywords)
