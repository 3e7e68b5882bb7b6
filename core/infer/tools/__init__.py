"""The work behind the commands that examine or convert a model: diff, profile, tune, bench and quantize."""
