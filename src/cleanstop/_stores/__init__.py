"""Where bytes come from and go to. A store gives "the bytes of version V from offset N"; an outlet takes an upload."""
