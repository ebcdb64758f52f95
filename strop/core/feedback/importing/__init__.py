"""What the rows of an imported file mean: their columns, their scores, and other tools' shapes."""
