"""Looking things up while the model writes."""
