"""The pocket judges' data and recipes."""
