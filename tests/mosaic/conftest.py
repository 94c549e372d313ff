import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType, SimpleNamespace
from unittest.mock import MagicMock

import pytest


@pytest.fixture(scope="module")
def mosaic():
    """MosaicML's writers and reader. They import torch without using it, so a stand-in does."""
    if (spec := find_spec("streaming")) is None:
        pytest.skip("testbed: mosaicml-streaming is not installed; run .ci/bed-mosaic.sh")
    with pytest.MonkeyPatch.context() as patch:
        for name in ("torch", "torch.distributed", "torch.utils", "torch.utils.data"):
            patch.setitem(sys.modules, name, MagicMock(Dataset=type("Dataset", (), {})))
        for name in ("streaming", "streaming.base"):  # their __init__ would import every dataset and cloud client
            package = ModuleType(name)
            package.__path__ = [str(Path(spec.origin).parents[1].joinpath(*name.split(".")))]
            patch.setitem(sys.modules, name, package)
        formats = import_module("streaming.base.format")
        reader = import_module("streaming.base.local").LocalDataset
        yield SimpleNamespace(MDSWriter=formats.MDSWriter, JSONWriter=formats.JSONWriter, LocalDataset=reader)
