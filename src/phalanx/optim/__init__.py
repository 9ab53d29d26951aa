"""AdamW, gradient norms and learning-rate schedules."""
