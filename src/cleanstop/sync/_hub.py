from ..hub import snapshot_download as _snapshot_download
from ._transfers import _blocking

snapshot_download = _blocking(_snapshot_download)
