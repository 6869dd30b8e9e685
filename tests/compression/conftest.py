import os

import pytest
import torch

os.environ["KERAS_BACKEND"] = "torch"


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture
def no_gradients():
    with torch.no_grad():
        yield
