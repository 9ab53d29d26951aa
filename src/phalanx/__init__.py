"""Plan, verify and train language models that are too big for one device."""
