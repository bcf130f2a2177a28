"""The decisions about compilation: which lower rungs to try, and which one to stay on."""
