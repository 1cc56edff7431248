"""The numbers that a tuned fit does not measure. bench/quality judges any change to them."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Settings:
    # The rows that are held out. More than ``cheap_share`` of them are given back in the end.
    held_share: float = 0.1
    held_rows: tuple[int, int] = (10, 2000)
    cheap_share: float = 0.05

    # Unless the user says otherwise, chains share the steps if each still gets this many epochs.
    chain_epochs: int = 100
    most_chains: int = 3
    most_draws: int = 32  # of all the chains

    # The schedule, in shares of the run.
    ramp: tuple[float, float] = (0.05, 0.65)
    first_draw: float = 0.65
    fair_draws: float = 0.4  # of the draws: those taken before the rows are given back
    last_lr: float = 0.06  # of the peak. Steps that stay long make the draws differ.

    # The step size.
    first_lr: float = 0.01
    trained_share: float = 0.1  # of first_lr: where the search starts for trained weights
    most_lr: float = 0.03
    narrow_fan_in: float = 36  # wider layers take shorter steps
    trained_steps: int = 300  # a longer run moves trained weights no further than this many
    trial_share: float = 0.02
    long_run_gain: float = 2.0  # a whole run does best with longer steps than its trial

    # The dial, and what it sets when it is at 1.
    first_dial: float = 3.0
    most_dial: float = 40.0
    usual_dial: float = 6.0
    temperature: float = 5e-4  # rises with the dial's square
    most_temperature: float = 0.3
    prior_scale: float = 7.0  # falls with the dial
    # A tighter prior would wear away trained weights that this data has no use for.
    trained_scale: float = 50.0
    decay: float = 0.1  # rises with the dial

    # Steering.
    gain: float = 0.5
    averaging: float = 0.3  # the share of the present weights in those that are judged
    leak: float = 0.02  # towards the usual dial, which settles what few rows cannot
    confidence: float = 0.94  # the aim for the factor on the logits, which calibration then applies
    residual_ratio: float = 0.65  # a regression's aim for its training over its held-out RMSE
    loss_gap: float = 0.2  # a callable's aim, in deviations of its loss from row to row


SETTINGS = Settings()
