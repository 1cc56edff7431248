import pytest
import torch

from contract.subjects import MOVING, Subject


def pytest_generate_tests(metafunc):
    """Runs a test on every optimizer and back end, or on those that its ``subjects`` mark names."""
    if "subject" in metafunc.fixturenames:
        mark = metafunc.definition.get_closest_marker("subjects", pytest.mark.subjects().mark)
        backends = [mark.kwargs["backend"]] if mark.kwargs else ["native", "reference"]
        subjects = [Subject(name, backend) for name in mark.args or MOVING for backend in backends]
        metafunc.parametrize("subject", subjects, ids=lambda s: f"{s.name}-{s.backend}")


@pytest.fixture(params=["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
def device(request):
    return torch.device(request.param)
