"""From the user's file and prompt to a report on their judge."""
