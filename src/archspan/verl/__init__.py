"""verl's command line and metric names, translated to ours. No other package knows them."""
