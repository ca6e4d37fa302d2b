"""Games of three lives, as an Atari env with a monitor beneath an episodic-life wrapper gives them."""


def record_games(recorder, scores):
    """Each life is an episode of two steps, and the last of each game has the monitor's info."""
    for score in scores:
        for life in range(3):
            recorder.reset(0)
            recorder.step(0, 1, 1.0, False)
            recorder.step(1, 2, 0.0, True, info={"episode": {"r": score, "l": 6}} if life == 2 else None)
