"""dsops in transformers' models, on the CPU and on a GPU if there is one."""

import pytest
import torch
from families import record_launches


@pytest.fixture(params=["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
def device(request):
    return request.param


@pytest.fixture(params=["float32", "float16", "bfloat16"])
def dtype(request):
    return getattr(torch, request.param)


@pytest.fixture
def launched(monkeypatch):
    return record_launches(monkeypatch)
