"""What an exported operator runs on. `export` copies these modules into one file, so they import only torch."""
