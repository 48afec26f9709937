from lmkiln import Progress
from lmkiln.train.adaptive_dropout import AdaptiveDropout


def test_dropout_follows_the_gap_between_validation_and_training_across_a_resume():
    dropouts, state = [], None
    for held in (1.0, 2.0, 2.0, 2.0, 1.01, 0.9, 0.9, 0.9, 0.9):
        callback = AdaptiveDropout(dropouts.append, most=0.12)
        if state:
            callback.load_state_dict(state)
        callback.after_step(Progress(metrics={"loss": 0.5}))
        callback.after_step(Progress(metrics={"loss": 1.5}, validation={"loss": held}))
        state = callback.state_dict()
    assert dropouts == [0, 0.05, 0.1, 0.12, 0.12, 0.07, 0.02, 0, 0]
