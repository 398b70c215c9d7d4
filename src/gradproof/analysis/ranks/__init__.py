"""Sets the ranks side by side, once the command has heard from them."""
