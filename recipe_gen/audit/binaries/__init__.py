"""Archives and libraries -> facts. Nothing here loads or judges what it reads."""
