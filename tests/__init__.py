"""Triton settles at its first import whether it interprets, so that must come before any other."""

import os
from importlib import import_module
from importlib.util import find_spec
from unittest.mock import patch

import torch

CAN_INTERPRET = bool(find_spec("triton")) and not torch.cuda.is_available()
if CAN_INTERPRET:
    with patch.dict(os.environ, TRITON_INTERPRET="1"):
        import_module("triton")
