"""What the notebooks share: profiles, the bootstrap, verdicts and the runner."""
