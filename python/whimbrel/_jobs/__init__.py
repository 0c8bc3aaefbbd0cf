"""Jobs, which are named maps that outlive their clients, and failures grouped by their cause."""
