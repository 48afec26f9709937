import pytest
import torch


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def kind(request):
    return request.param


@pytest.fixture(scope="session")
def need(kind):
    def check(ranks):
        if kind == "cuda" and torch.cuda.device_count() < ranks:
            pytest.skip(f"There are fewer than {ranks} CUDA device(s).")

    check(1)
    return check
