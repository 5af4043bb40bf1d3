"""The parts of a report. Each takes an audit's scored rows, and gives a `Section`."""
