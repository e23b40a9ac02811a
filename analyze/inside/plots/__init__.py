"""Page sections for analyze.figures: each has a caption and callbacks that draw its figures."""
