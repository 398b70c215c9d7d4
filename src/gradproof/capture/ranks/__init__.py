"""What one rank can see of data-parallel training. Nothing here talks to another rank."""
