"""`calibrate` learns a model's codec here, from that model's own full prefills."""
