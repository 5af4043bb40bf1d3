"""From the user's file and judge to a report, a comparison or a repair."""
