"""Problems: the causes that outlive their cycles, and what became of each."""
