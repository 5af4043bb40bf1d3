"""What the notebooks share: profiles, studies, estimates and the runner."""

import lazy_loader

__getattr__, _, _ = lazy_loader.attach(__name__, ["heads", "stages"])  # jl.heads and jl.stages
