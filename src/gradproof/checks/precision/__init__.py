"""What goes wrong at a cast to 16 bits."""
