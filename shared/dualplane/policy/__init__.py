"""Pure decisions: the same functions serve every caller that places or moves work."""
