"""The one-page PDF, for viewers that cannot show a structured report."""
