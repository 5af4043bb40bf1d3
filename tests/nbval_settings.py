"""A pytest plugin for nbval runs: warnings and progress bars are not results."""


def pytest_collectstart(collector):
    if hasattr(collector, "skip_compare"):
        collector.skip_compare += ("stderr",)
