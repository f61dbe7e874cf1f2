"""What people read: progress in the terminal, figures and the HTML page."""
