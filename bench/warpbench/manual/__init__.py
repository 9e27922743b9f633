"""`warpbench figures`: the manual's measured tables, from results files."""
