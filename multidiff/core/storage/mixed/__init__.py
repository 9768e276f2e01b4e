"""The context-mixing stream coding. Match models predict each byte, and a mixer estimates whether they are right."""
