"""What all vision towers share, and those of Gemma and LFM2, each of which is imported when its first image comes."""
