"""What the notebooks share: profiles, the bootstrap, verdicts and the runner."""

import lazy_loader

__getattr__, _, _ = lazy_loader.attach(
    __name__, ["heads", "nulls", "stages"]
)  # jl.heads and jl.stages
