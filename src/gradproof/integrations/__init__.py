"""Front ends inside other tools: pytest, notebooks and trainers. Importing this loads none."""
