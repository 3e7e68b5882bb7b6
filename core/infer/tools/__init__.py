"""What looks into a model or makes a file of it: diff, profile, tune, bench and quantize."""
