"""Checkpoints that earlier versions wrote load for ever, and go on as they did then.

After a change of format, `cd tests && python -m contract.test_stored` adds that format's
checkpoints. Never rewrite old ones.
"""

from pathlib import Path

import pytest
import torch

from contract.subjects import MAKERS, Subject, assert_agree, parameters, params_of, snapshot, train
from softleap.optim.state import FORMAT_VERSION

STORED = Path(__file__).with_name("stored")
SHAPES = (3, 4), (3,)
PAUSES = {"exact": 2, "tuning": 30}  # within warm-up and after it


def test_the_present_format_is_stored():
    assert all((STORED / f"{name}-v{FORMAT_VERSION}.pt").exists() for name in MAKERS)


@pytest.mark.subjects(*MAKERS)
@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_stored_checkpoint_goes_on_as_it_did(subject, device, version):
    stored = torch.load(STORED / f"{subject.name}-v{version}.pt", device, weights_only=True)
    optimizer = subject([torch.nn.Parameter(weights) for weights in stored["weights"]])
    optimizer.load_state_dict(stored["optimizer"])
    assert_agree(train(optimizer, 3), stored["three steps on"])


def store(name, path):
    options = {"warmup": 25} if name == "tuning" else {}
    optimizer = Subject(name, "native")(parameters(*SHAPES), **options)
    stored = {"weights": train(optimizer, PAUSES.get(name, 30)), "optimizer": snapshot(optimizer)}
    stored["three steps on"] = train(optimizer, 3)
    assert not torch.equal(params_of(optimizer)[0], stored["weights"][0])
    torch.save(stored, path)


if __name__ == "__main__":
    for name in MAKERS:
        if not (path := STORED / f"{name}-v{FORMAT_VERSION}.pt").exists():
            store(name, path)
