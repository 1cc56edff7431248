"""The same calibration and the same scores for every method."""

from typing import NamedTuple

import torch
from sklearn.metrics import roc_auc_score
from torch import Tensor

from bench.sparsity.runs import score
from softleap.fitting.factor import WIDE, best_factor, best_pair, doubted


class Pool(NamedTuple):
    """Members' outputs, as (members, rows, columns). A regression's have Gaussian noise."""

    outputs: Tensor
    noise: Tensor | None = None  # (members, 1, 1)
    doubt: float = 0.0

    def times(self, factor: float) -> "Pool":
        if self.noise is None:
            return Pool(self.outputs * factor)
        return Pool(self.outputs, self.noise * factor)

    def probabilities(self) -> Tensor:
        chances = self.outputs.double().softmax(-1).mean(0)
        return (1 - self.doubt) * chances + self.doubt / chances.shape[1]

    def nlls(self, targets: Tensor) -> Tensor:
        if self.noise is None:
            return -self.probabilities()[torch.arange(len(targets)), targets].clamp_min(1e-30).log()
        logs = torch.distributions.Normal(self.outputs, self.noise).log_prob(targets)[..., 0]
        return torch.tensor(len(logs)).log() - logs.double().logsumexp(0)


def calibrated(outputs: Tensor, held_out: Tensor, targets: Tensor) -> Pool:
    """By the rule that ``fit`` uses."""
    if not targets.is_floating_point():
        logs = -torch.stack([Pool(held_out).times(factor).nlls(targets) for factor in WIDE])
        factor, doubt = best_pair(-doubted(logs, outputs.shape[2]).sum(2))
        return Pool(outputs * factor, None, doubt)
    noise = (held_out.mean(0) - targets).square().mean().sqrt().expand(len(outputs), 1, 1)
    nlls = [float(Pool(held_out, noise).times(factor).nlls(targets).sum()) for factor in WIDE]
    return Pool(outputs, noise).times(best_factor(WIDE, nlls).value)


def held_out_nll(outputs: Tensor, targets: Tensor) -> float:
    return float(calibrated(outputs, outputs, targets).nlls(targets).mean())


def scores(test: Pool, strange: Pool, targets: Tensor) -> dict[str, float]:
    """``ece noise`` is what perfect calibration would stay under, 19 times in 20."""
    nlls = test.nlls(targets)
    if test.noise is not None:
        level = torch.distributions.Normal(test.outputs, test.noise).cdf(targets).mean(0)
        covered = ((level - 0.5).abs() <= 0.45).double().mean()
        return {"nll": float(nlls.mean()), "coverage": float(covered)}
    chances = test.probabilities()
    made_up = torch.multinomial(chances, 40, True, generator=torch.Generator().manual_seed(0))
    eces = torch.tensor([score(chances, labels)["ece"] for labels in made_up.T])
    entropies = [torch.special.entr(p).sum(1) for p in (chances, strange.probabilities())]
    is_strange = [0] * len(entropies[0]) + [1] * len(entropies[1])
    return score(chances, targets) | {
        "nll": float(nlls.mean()),
        "ece noise": float(eces.quantile(0.95)),
        "auroc": float(roc_auc_score(is_strange, torch.cat(entropies))),
    }
