import pytest
import torch

from gradproof.ops import _device


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="module", params=["CPU methods", "GPU methods"])
def methods(request):
    """Runs a module's tests twice, the second time with what the ops would do on a GPU."""
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "GPU methods":
            patch.setattr(_device, "is_gpu", lambda device: device.type != "meta")
        yield request.param
