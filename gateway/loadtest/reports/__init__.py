"""What a user is shown: progress, tables, charts and the HTML page."""
