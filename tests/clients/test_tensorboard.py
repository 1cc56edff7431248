import pytest

pytest.importorskip("tensorboard")


def test_the_example_logs_the_curve_that_the_summary_shows(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    from examples.tensorboard_logging import main

    curve = main(str(tmp_path), epochs=4).summary().curve
    events = EventAccumulator(str(tmp_path)).Reload().Scalars("held-out/nll")
    assert [event.step for event in events] == curve["step"] and len(events) == 4
    assert [event.value for event in events] == pytest.approx(curve["nll"])
