"""What other libraries must do differently for a cut model. Nothing here imports them."""
