"""Checkpoints of format version 1, which only the minibatch sampler wrote."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from softleap._support.files import section, under
from softleap.fitting.problem import Problem
from softleap.model import models
from softleap.posterior.storage import Packed

_MOST_CHAINS = 1 << 16


def _plan(old: dict[str, Any], names: list[str]) -> dict[str, Any]:
    """Its chain goes on with the priors and the decay that are in its optimizer's state."""
    same = ("chains", "draws", "epochs", "batch_size", "steps", "warmup", "lr", "temperature")
    trained = dict.fromkeys(names if old["fine_tunes"] else (), old["lr"])
    return {
        **{name: old[name] for name in (*same, "sparsity")},
        "is_tuned": old["sparsity"] is not None,
        "first_sigma": old["first_sigma"] or [1.0],
        "trained_lrs": trained | old["backbone_lrs"],
        "obeys_lr": True,
    }


def migrated(tensors: dict[str, Tensor], header: dict[str, Any]) -> Packed:
    plan, number = header["plan"], header["chain"]
    traces = [row[row.isfinite()].tolist() for row in tensors["run/trace"][:_MOST_CHAINS]]
    if not 0 <= number < plan["chains"] == len(traces):
        raise ValueError("its parts disagree about the number of chains")
    live = {n: t for n, t in tensors.items() if not n.startswith(("store/", "start/", "run/"))}
    own = {n: t for n, t in tensors.items() if n.startswith(("store/", "start/"))}
    steps = [plan["steps"]] * number + [header["groups"][0]["steps"]]
    chain = {name: header[name] for name in ("groups", "misfit", "sigma")}
    sampler = {
        "plan": _plan(plan, [group["param_names"][0] for group in chain["groups"]]),
        "dials": [1.0] * len(traces),
        "reached": {name: plan[name] for name in ("epochs", "draws")},
        "steps": steps + [0] * (len(traces) - len(steps)),
        "traces": traces,
        "chains": {str(number): {**chain, "dial": 1.0}},
        "live": number,
    }
    setup = {
        "method": "minibatch",
        "dropout": True,
        "rescales_outputs": False,
        "may_hold_out": False,
    }
    job = {name: value for name, value in header["job"].items() if name != "fit"}
    return under("sampler", own | under(f"chain/{number}", live)), {
        "job": job,
        "setup": setup,
        "sampler": sampler,
        "curve": {},
        "result": None,
        "shares_draws": False,
    }


def differences(problem: Problem, tensors: dict[str, Tensor]) -> list[str]:
    """Its digest of the job was of that release's own arithmetic, so it is the model that is
    compared here, and the data and likelihood by ``fits_as_it_did``."""
    stored = {n.partition("/model/")[2]: t for n, t in tensors.items() if "/model/" in n}
    live = models.tensors_of(problem.model.module)
    if {n: t.shape for n, t in stored.items()} != {n: t.shape for n, t in live.items()}:
        return ["its model's shapes differ"]
    frozen = (n for n, p in problem.model.module.named_parameters() if not p.requires_grad)
    if not all(torch.equal(stored[name].to(live[name]), live[name]) for name in frozen):
        return ["its model's frozen parameters differ"]
    is_same = set(section(tensors, "sampler/store/values")) == set(problem.slots)
    return [] if is_same else ["its likelihood or sampled parameters differ"]


@torch.no_grad()
def fits_as_it_did(problem: Problem, state: dict[str, Any]) -> bool:
    """Whether the stored weights, which the model now has, fit these data about as well as they
    fitted their own in the last steps."""
    (chain,), sample, noise = state["chains"].values(), problem.sample, problem.noise
    weights = noise.term_weights(np.array(chain["sigma"] or noise.start))
    terms = sum(problem.terms(batch).double().cpu().numpy() for batch in sample.chunks())
    misfit, stored = float((terms * weights).sum()) / sample.size, chain["misfit"]
    # It was stored without its sign. Only a callable's can be negative, as its trace then is.
    is_negative = noise.scale is None and state["traces"][state["live"]][-1] < 0
    return bool(misfit < (-0.5 if is_negative else 1.5) * stored + 0.05)
