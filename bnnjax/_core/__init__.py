"""What every other package builds on: codes, bit planes, scales, windows, problems and stages."""
