"""Pages and terminal summaries, drawn from stored results. Nothing here measures."""
