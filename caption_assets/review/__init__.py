"""What `review` needs to find and correct images at once, whatever the size of the tables."""
