#!/usr/bin/env bash
# One real model from the Hugging Face Hub (91 MB), which huggingface_hub then reads offline. Arguments go to pytest.
set -euo pipefail

CLEANSTOP_TEST_REAL_HUB=1 "$VENV/bin/python" -m pytest tests/hub/test_real_hub.py "$@"
