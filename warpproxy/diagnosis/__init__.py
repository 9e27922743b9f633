"""What is wrong with each path, as a finding and in words."""
