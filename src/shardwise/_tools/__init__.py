"""Ways to see what a program does: trace, show, verify and dry runs."""
