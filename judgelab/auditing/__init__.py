"""From the user's file and prompt to a report on their judge."""

import lazy_loader

__getattr__, _, _ = lazy_loader.attach(__name__, ["report"])  # jl.report
