"""Inside the Unfair Judge: answers, cues, directions, steering and prediction."""
